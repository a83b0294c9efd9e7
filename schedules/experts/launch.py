"""What these small kernels share: each is one function for a CPU and one for a GPU."""

from collections.abc import Callable

from tvm import ir
from tvm.script import tirx as T
from tvm.target import Target

from ...intrinsics import ptx
from ...intrinsics.ptx import WARP, bind, named, when
from ...lowering.targets import has_dependent_launch, is_cuda
from ..core.tensors import Tensors, ceil_div
from ..core.variant import Variant, function

_WARPS = 4


def variant(name: str, target: Target, emit: Callable[[Tensors], None]) -> Variant:
    name = f"{'cuda' if is_cuda(target) else 'cpu'}_{name}"
    return Variant(
        name,
        "general-purpose",
        lambda tensors: function(lambda: emit(tensors)),
        name,
        dependent_launch=has_dependent_launch(target),
    )


def enter(target: Target, blocks: ir.Expr | int, threads: int) -> tuple[ir.Expr, ir.Expr]:
    """Gives the block and the thread."""
    ptx.enter_device()
    place = named("block", T.cta_id([blocks])), named("thread", T.thread_id([threads]))
    if has_dependent_launch(target):
        ptx.wait_for_kernel_before()
    return place


def in_warps(target: Target, count: ir.Expr, body: Callable[[ir.Expr, ir.Expr], None]) -> None:
    """A kernel in which `body` gets each number below `count` in one warp, and the lane."""
    block, thread = enter(target, ceil_div(count, _WARPS).astype("int32"), _WARPS * WARP)
    with when((own := bind(block.astype(count.ty.dtype) * _WARPS + thread // WARP)) < count):
        body(own, thread % WARP)
