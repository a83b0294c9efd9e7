"""Lowers a Relax module for the virtual machine, with our kernels for what they match."""

from collections.abc import Callable

from tvm import ir, relax
from tvm.ir.transform import Sequential
from tvm.relax.backend.cuda import pipeline as stock
from tvm.target import Target

from ..compat.grid_axes import fold_grids
from ..compat.memory_planner import finalize_passes
from ..compat.sizes_from_tensors import define_sizes_first, keep_size_names
from ..lowering.paths import Path
from ..lowering.targets import is_cuda
from ..schedules.core.selection import Choice
from ..schedules.rules.apply import schedule_functions
from .byoc import BACKEND, add_partition
from .call_kernels import call_kernels
from .channels_last import channels_last
from .convolutions import pad_channels
from .filters import Filters
from .head_views import view_heads
from .legalize import legalize
from .library import Library
from .reshapes import join_reshapes, view_reshapes
from .rotary import fuse_rotary
from .small_floats import retype_as_codes, widen_operators
from .static_scales import find_static_scales


class _Pipeline:
    """Its passes note each kernel's schedule in `choices`."""

    def __init__(self, target: Target, cast: Path | None, library: Library) -> None:
        self.target, self.cast, self.library = target, cast, library
        self.choices: list[Choice] = []

    def passes(self) -> list[Callable[[ir.IRModule], ir.IRModule]]:
        """FoldConstant is left out on purpose: it would evaluate FP8 casts with stock TVM."""
        return [
            # Operators on small floats compute in float32, and every pure call joins a dataflow block.
            lambda mod: find_static_scales(mod, self.target),
            widen_operators,
            keep_size_names,
            relax.transform.DecomposeOpsForInference(),
            relax.transform.ConvertToDataflow(min_size=1),
            # Convolutions get their channels last, and filters that are constants are rearranged now.
            lambda mod: Filters(pad_channels(channels_last(mod)), replaces_parameters=False).module,
            # Our operators, with the neighbours that they take in, become calls to kernels.
            fuse_rotary,
            view_heads,
            self.call_kernels,
            self.run_codegen,
            # TVM turns the other operators into loops and fuses them, and the rules schedule those.
            join_reshapes,
            self.dispatch_libraries,
            legalize,
            relax.transform.AnnotateTIROpPattern(),
            relax.transform.FuseOps(),
            relax.transform.FuseTIR(),
            define_sizes_first,
            view_reshapes,
            self.schedule_functions,
            # What is left becomes code for the virtual machine.
            retype_as_codes,
            Sequential(stock.dataflow_lower_passes(self.target)),
            self.finalize,
        ]

    def call_kernels(self, mod: ir.IRModule) -> ir.IRModule:
        mod = call_kernels(mod, self.library)
        self.choices += self.library.choices
        return mod

    def run_codegen(self, mod: ir.IRModule) -> ir.IRModule:
        """Compiles what a user has partitioned.

        Our code generator cannot hand its choices back through TVM.
        """
        library = Library(self.target, self.cast)
        for _, func in sorted(mod.functions_items(), key=lambda item: item[0].name_hint):
            if func.attrs.get("Codegen") == BACKEND:
                add_partition(library, func)
        self.choices += library.choices
        return relax.transform.RunCodegen({BACKEND: {"cast": self.cast}} if self.cast else None)(mod)

    def dispatch_libraries(self, mod: ir.IRModule) -> ir.IRModule:
        """TVM has kernels of its own for sorting, scanning and sampling."""
        if not is_cuda(self.target):
            return relax.backend.DispatchSortScan()(mod)
        users_own = {name.name_hint for name in mod.functions}
        mod = Sequential(stock.library_dispatch_passes(self.target))(mod)
        for name, func in mod.functions_items():
            if name.name_hint not in users_own:
                mod[name] = fold_grids(func)
        return mod

    def schedule_functions(self, mod: ir.IRModule) -> ir.IRModule:
        mod, choices = schedule_functions(mod, self.target, self.cast)
        self.choices += choices
        return mod

    def finalize(self, mod: ir.IRModule) -> ir.IRModule:
        return Sequential(finalize_passes(mod, self.target))(mod)


def lower(
    mod: ir.IRModule, target: Target, cast: Path | None = None, library: Library | None = None
) -> tuple[ir.IRModule, list[Choice]]:
    """`library` takes our kernels. By default they become part of the executable."""
    pipeline = _Pipeline(target, cast, library or Library(target, cast))
    with target:
        for each in pipeline.passes():
            mod = each(mod)
    return mod, list(dict.fromkeys(pipeline.choices))
