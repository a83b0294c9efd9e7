"""Our schedules as a rule for a user's own MetaSchedule run."""

from typing import Any

from tvm import ir, s_tir
from tvm.ir.utils import derived_object
from tvm.runtime import Module
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..lowering.targets import resolve_target
from ..programs import compile
from ..schedules.rules.matmul import CHOSEN, config_number, recognised
from ..schedules.rules.sums import NotAMatmul
from .tasks import Task


@derived_object
class TuningRule(ms.schedule_rule.PyScheduleRule):
    """Samples one of our configs for a matmul or a convolution, and leaves other functions alone.

    The choice is an annotation, which `tvm_fp8.compile` turns into the kernel. So give
    MetaSchedule's builder `f_build=TuningRule.build`.
    """

    def __init__(self) -> None:
        self.target = None

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self.target = resolve_target(context.target)

    def apply(self, schedule: s_tir.Schedule, block: Any) -> list[s_tir.Schedule]:
        func = schedule.mod[schedule.func_working_on]
        if schedule.get(block).name_hint != "root":
            return [schedule]
        try:
            matmul = recognised(func, cast=None)
            ranges = tuple((size, size) if size else (1, 4096) for size in matmul.static_sizes)
            space = Task(matmul, ranges).space(self.target)
        except NotAMatmul:
            return [schedule]
        numbers = [config_number(variant) for variant in space.values()]
        schedule.annotate(
            block, CHOSEN, schedule.sample_categorical(numbers, [1 / len(numbers)] * len(numbers))
        )
        return [schedule]

    def clone(self) -> "TuningRule":
        rule = TuningRule()
        rule.target = self.target
        return rule


def _build(mod: ir.IRModule, target: Target, _: Any = None) -> Module:
    return compile(mod, target).mod


TuningRule.build = staticmethod(_build)  # derived_object would drop it from the class's body
