"""The few largest values of each short row, as a router picks them, in one sweep of the row for each.

Equal values come in the order of their columns, and a NaN is above infinity, as in a stable sort.
"""

from collections.abc import Callable

from tvm import ir, tirx
from tvm.script import tirx as T
from tvm.target import Target

from ...intrinsics.ptx import WARP, assign, bind, reduce_in_warp, when
from ...lowering.targets import is_cuda
from ..core.loads import gpu_load, plain_load
from ..core.tensors import Tensors, ceil_div, offset
from ..core.variant import Variant
from ..core.vectors import variable
from . import launch

MOST_COLUMNS, MOST_PICKS = 1024, 32
_NAN, _BELOW_ALL = 0x7F800001, -(2**31) + 1


def _rank(value: ir.Expr, let: Callable[[ir.Expr], ir.Expr]) -> ir.Expr:
    """An integer that is ordered as the values are."""
    bits = let(T.reinterpret("int32", value))
    magnitude = let(T.min(bits & 0x7FFFFFFF, _NAN))
    return let(T.Select(tirx.all(bits < 0, magnitude < _NAN), 0 - magnitude, magnitude))


def _pick(tensors: Tensors, columns: int, picks: int, row: ir.Expr, lane: ir.Expr | None) -> None:
    """Finds one row's picks. On a CPU, `lane` is None."""
    let, load, lanes = (variable, plain_load, 1) if lane is None else (bind, gpu_load, WARP)
    last_rank, last_column = let(T.int32(_NAN + 1)), let(T.int32(0))
    with T.serial(picks, unroll=False) as nth:
        best, chosen = let(T.int32(_BELOW_ALL)), let(T.int32(0))
        with T.serial(ceil_div(columns, lanes)) as turn:
            column = turn if lane is None else T.min(turn * lanes + lane, columns - 1)
            rank = _rank(load(tensors["x"], offset(row, columns, column)), let)
            is_later = tirx.any(rank < last_rank, tirx.all(rank == last_rank, column > last_column))
            assign(chosen, T.Select(tirx.all(is_later, rank > best), column, chosen))
            assign(best, T.Select(is_later, T.max(rank, best), best))
        assign(last_rank, best if lane is None else reduce_in_warp("max", best))
        assign(
            last_column,
            chosen if lane is None else reduce_in_warp("min", T.Select(best == last_rank, chosen, columns)),
        )
        with when(tirx.const(True) if lane is None else lane == 0):
            value = load(tensors["x"], offset(row, columns, last_column))
            assign(tensors["values"][offset(row, picks, nth)], value)
            assign(tensors["columns"][offset(row, picks, nth)], last_column.astype("int64"))


def variant(columns: int, picks: int, target: Target) -> Variant:
    def on_gpu(tensors: Tensors) -> None:
        launch.in_warps(target, tensors.m, lambda row, lane: _pick(tensors, columns, picks, row, lane))

    def on_cpu(tensors: Tensors) -> None:
        with T.parallel(tensors.m) as row:
            _pick(tensors, columns, picks, row, None)

    return launch.variant("top_k", target, on_gpu if is_cuda(target) else on_cpu)
