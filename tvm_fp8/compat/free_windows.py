"""Over a free height or width, dlight may give a convolution a schedule that TVM then cannot lower."""

from collections.abc import Callable

import tvm
from tvm import s_tir, tirx

from ..support.search import find


def _slides_over_a_free_size(func: tirx.PrimFunc) -> bool:
    """The result's size is then a sum or a quotient, which no plain matmul's is."""
    blocks = [block for block in find(func.body, s_tir.SBlock) if block.init]
    sizes = [axis.dom.extent for block in blocks for axis in block.iter_vars]
    return any(find(size, kind) for size in sizes for kind in (tirx.Add, tirx.Sub, tirx.FloorDiv))


def fails_to_lower(
    func: tirx.PrimFunc, scheduled: tirx.PrimFunc, build: Callable[[tirx.PrimFunc], object]
) -> bool:
    """Only such a function pays for the trial."""
    if not _slides_over_a_free_size(func):
        return False
    try:
        build(scheduled.with_attr("global_symbol", "main"))
    except (tvm.error.InternalError, ValueError):
        return True
    return False
