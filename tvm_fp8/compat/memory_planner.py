"""TVM's memory planner lets one side of an If use what only the other allocates, which crashes."""

from tvm import ir, relax, transform
from tvm.relax.backend.cuda import pipeline as stock
from tvm.target import Target

from ..support.search import find


def finalize_passes(mod: ir.IRModule, target: Target) -> list[transform.Pass]:
    """TVM's last passes before the virtual machine, less the planner if `mod` has an If."""
    branches = any(
        find(func, relax.If) for func in mod.functions.values() if isinstance(func, relax.Function)
    )
    passes = stock.finalize_passes(target)
    return [each for each in passes if not branches or each.info.name != "StaticPlanBlockMemory"]
