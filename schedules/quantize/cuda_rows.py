"""One pass over the rows of a formula, such as a normalization or a gated activation.

Its values are stored, or quantized to e4m3 or e5m2, or both. They wait in registers for their scale.
"""

from collections.abc import Iterator
from dataclasses import asdict

from tvm import ir, tirx
from tvm.script import tirx as T

from ...intrinsics import floats, ptx
from ...intrinsics.mma import store_words
from ...intrinsics.ptx import WARP, assign, bind, when
from ...lowering.paths import FP8_CAPABILITY
from ...numerics.formats import NATIVE
from ..core.formula import Formula, Source, Step
from ..core.matrix import scale_value
from ..core.tensors import Tensors, ceil_div, offset
from ..core.variant import Variant, function
from .problem import Quantization, RowCast
from .row_tile import LANES, RowTile, Team, Values, largest_of

_MOST_THREADS, _MOST_VECTORS = 1024, 4
_BEST_VECTORS = 3, 2, 4, 1
_MOST_SHARING_THREADS = 512  # a larger block has the SM's registers to itself, so none loads while it stores
_SEGMENT_THREADS = 128
_WARP_TEAMS = 4  # in a block, since a GPU cannot start blocks as fast as a lone warp finishes a row
_MOST_PREFETCHING_TEAMS = 128  # with more, the first ones bring the data for the rest

Problem = Quantization | RowCast


def _needs_whole_rows(op: Problem) -> bool:
    finds_row_scales = isinstance(op, Quantization) and op.encoding.block[1] is None
    return finds_row_scales or bool(op.prologue and op.prologue.spans_rows)


def decline(op: Problem, capability: int) -> str:
    if op.encoding and capability < FP8_CAPABILITY:
        return f"no instruction casts to FP8 before sm_{FP8_CAPABILITY}"
    if op.encoding and op.encoding.format not in NATIVE:
        return f"no instruction casts to {op.encoding.format.name}"
    if isinstance(op, Quantization):
        height, width = op.encoding.block
        if op.encoding.has_tensor_scale:
            return "one pass takes no second scale"
        if height != 1 or width not in (None, *(LANES << power for power in range(6))):
            return "one pass needs a scale for each row, or for 8, 16, 32, 64, 128 or 256 values of a row"
    if op.k % LANES or not op.k:
        return f"one pass needs K to be a multiple of {LANES}"
    if _needs_whole_rows(op) and op.k > (most := Team(_MOST_THREADS, _MOST_VECTORS).span):
        return f"a row of more than {most} values does not fit in registers"
    return ""


def configs(op: Problem) -> Iterator[Team]:
    """The one with the most threads comes first."""
    for vectors in range(1, _MOST_VECTORS + 1):
        threads = ceil_div(op.k, vectors * LANES * WARP) * WARP
        if not _needs_whole_rows(op):
            threads = min(threads, _SEGMENT_THREADS)
        if threads <= _MOST_THREADS and (vectors - 1) * threads * LANES < op.k:
            yield Team(threads, vectors)


def variant(op: Problem, team: Team, dependent_launch: bool) -> Variant:
    return Variant(
        f"cuda_quantize_rows, {team.threads} threads x {team.vectors * LANES} values",
        "cvt.rn.satfinite" if op.encoding else "general-purpose",
        lambda tensors: function(lambda: _emit(op, team, tensors, dependent_launch)),
        dependent_launch=dependent_launch,
        family="cuda_quantize_rows",
        knobs=asdict(team),
    )


def variants(op: Problem, sm_count: int, dependent_launch: bool) -> list[Variant]:
    """With few rows the time is that of one thread's work, and with many that of the memory."""
    first, *others = configs(op)
    few = variant(op, first, dependent_launch).up_to(sm_count)

    def rank(team: Team) -> tuple[int, bool, bool, int]:
        """Idle lanes cost most, once they are an eighth of all. Next come a lone block, and a barrier."""
        idle, is_alone = -op.k % team.span * 8 // op.k, team.threads > _MOST_SHARING_THREADS
        return idle, is_alone, team.threads > WARP, _BEST_VECTORS.index(team.vectors)

    many = min((first, *others), key=rank)
    return [few] * (many != first) + [variant(op, many, dependent_launch)]


def _emit(op: Problem, team: Team, tensors: Tensors, dependent_launch: bool) -> None:
    formula = op.prologue or Formula((Step("load", op.x_dtype, source=Source("x", op.x_dtype, op.k)),))
    segments, teams = ceil_div(op.k, team.span), _WARP_TEAMS if team.threads == WARP else 1
    count = tensors.m * segments
    ptx.enter_device()
    block = ptx.named("block", T.cta_id([ceil_div(count, teams)]))
    thread = ptx.named("thread", T.thread_id([teams * team.threads]))
    place = bind(block * teams + thread // team.threads if teams > 1 else block)
    with when(place < count if teams > 1 else tirx.const(True)):
        if op.prologue:  # the rows that the product before it wrote last are still in L2
            place = bind(count - 1 - place)
        tile = RowTile(tensors, op.k, team, thread % team.threads, place // segments, place % segments)
        if dependent_launch:
            with when(count <= _MOST_PREFETCHING_TEAMS):
                tile.prefetch_shared(formula)
            ptx.wait_for_kernel_before()
        given = floats.load(tensors["scale"], 0) if isinstance(op, RowCast) and op.encoding else []
        values = tile.evaluate(formula)
        for index, vector in tile.vectors(values) if op.keeps_values else ():
            floats.store(tensors["values"], index, vector)
        if isinstance(op, Quantization):
            _store_codes(op, tile, _scaled(op, tile, values))
        elif given:
            _store_codes(op, tile, floats.divide_all(values, given[0], clamps=True))


def _scaled(op: Quantization, tile: RowTile, values: Values) -> Values:
    """Finds and stores the scales, and divides by them."""
    encoding, width = op.encoding, op.encoding.block[1]

    def divided(sharing: Values, largest: ir.Expr, column: ir.Expr) -> Values:
        stored = bind(op.stored_scale(T.reinterpret("uint32", largest)))
        down, across = encoding.block_of(tile.row, column)
        with when(tirx.all(column % (width or op.k) == 0, column < op.k)):
            assign(tile.tensors["data_scale"][offset(down, encoding.grid(1, op.k)[1], across)], stored)
        return floats.divide_all(sharing, bind(scale_value(stored, encoding)))

    if width is None:
        return divided(values, tile.largest(values), tile.columns[0])
    quotients = []
    for nth, column in enumerate(tile.columns):
        own = [values[(nth * LANES + lane) % len(values)] for lane in range(LANES)]
        quotients += divided(own, ptx.among_lanes(largest_of(own), floats.maximum, width // LANES), column)
    return quotients


def _store_codes(op: Problem, tile: RowTile, quotients: Values) -> None:
    assert op.encoding
    for index, vector in tile.vectors(quotients):
        words = floats.pack_fp8(vector, op.encoding.format.name)
        store_words("global", tile.tensors["data"].ptr_to([index]), words)
