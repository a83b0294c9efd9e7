"""A kernel that lays FP8 values out as wgmma needs them, with their tokens last.

In each tile of 128 keys, a lane holds the scores 2t, 2t + 1, 2t + 8 and 2t + 9 of every 16, but wgmma's A
takes 4t to 4t + 3 from it. The staged values and row scales have that order, so no score changes lanes.
"""

from typing import Any

from tvm import ir
from tvm.script import tirx as T

from ....intrinsics import floats, ptx
from ....intrinsics.mma import load_words, store_words
from ....intrinsics.ptx import WARP, assign, bind, emit, named, permute_bytes, register, when
from ....numerics.scaling import MIN_SCALE
from ...core.tensors import ceil_div, offset
from ..problem import AttentionProblem
from ..sequences import Sequences

KEYS = 128
# A tile's row scales: those of k, those of v over their largest, and that largest, padded to 16 bytes.
K_SCALES, V_RATIOS, V_UNIT, SCALE_FLOATS = 0, KEYS, 2 * KEYS, 2 * KEYS + 4


def padded_width(problem: AttentionProblem) -> int:
    return max(64, 1 << (problem.width - 1).bit_length())


def has_row_scales(problem: AttentionProblem) -> bool:
    return "row" in (problem.scaling("k"), problem.scaling("v"))


def tile_count(problem: AttentionProblem, batch: Any, keys: Any) -> Any:
    return batch * problem.kv_heads * ceil_div(keys, KEYS)


def tile_index(sequences: Sequences, batch: ir.Expr, kv_head: ir.Expr, from_end: ir.Expr) -> ir.Expr:
    down = ceil_div(sequences.most_keys, KEYS)
    return (batch * down + T.min(from_end, down - 1)) * sequences.problem.kv_heads + kv_head


def _key_at(place: Any) -> Any:
    return place // 16 * 16 + place % 16 // 4 * 2 + place % 4 // 2 * 8 + place % 2


def _transposed(words: list[ir.Expr]) -> list[ir.Expr]:
    """Of four bytes by four."""
    low, high = (
        [permute_bytes(words[at], words[at + 1], pick) for at in (0, 2)] for pick in (0x5140, 0x7362)
    )
    return [permute_bytes(first, second, pick) for first, second in (low, high) for pick in (0x5410, 0x7632)]


def emit_kernel(sequences: Sequences) -> None:
    """A block takes a tile, and a thread 16 keys by 4 columns. Keys before the start become zeros."""
    problem, tensors, width = sequences.problem, sequences.tensors, padded_width(sequences.problem)
    ptx.enter_device()
    block = named("block", T.cta_id([tile_count(problem, sequences.batch, sequences.most_keys)]))
    thread = named("thread", T.thread_id([2 * width]))
    of_warps = T.alloc_shared((KEYS // WARP,), "uint32")
    ptx.wait_for_kernel_before()
    down, kv_head, tile = (
        ceil_div(sequences.most_keys, KEYS),
        block % problem.kv_heads,
        block // problem.kv_heads,
    )
    sequence = sequences.at(bind(T.truncdiv(tile, down)))
    first_key = bind(sequence.length - (T.truncmod(tile, down) + 1) * KEYS)

    def row_of(key: ir.Expr) -> ir.Expr:
        return sequences.key_row(sequence.batch, key, kv_head)

    chunk, column = thread // (width // 2) * 2 + thread % 2, thread % (width // 2) // 2 * 4
    words = [register("uint32", T.uint32(0)) for _ in range(16)]
    for place, word in enumerate(words):
        key = first_key + chunk * 16 + _key_at(place)
        with when(T.And(key >= 0, column < problem.width)):
            load_words("global", [word], tensors["v"].ptr_to([offset(row_of(key), problem.width, column)]))
    scales, key = {name: register("float32", T.float32(0)) for name in "kv"}, first_key + _key_at(thread)
    if has_row_scales(problem):
        with when(T.And(thread < KEYS, key >= 0)):
            for name, held in scales.items():
                assign(held, sequences.scale(name, row_of(key)))
    for nth, line in enumerate(
        zip(*(_transposed(words[at : at + 4]) for at in range(0, 16, 4)), strict=True)
    ):
        into = offset(offset(block, width, column + nth), KEYS, chunk * 16)
        store_words("global", tensors["staged_v"].ptr_to([into]), line)
    if not has_row_scales(problem):
        return

    largest = bind(T.reinterpret("uint32", T.max(T.abs(scales["v"]), T.float32(MIN_SCALE))))
    emit("redux_sync.max.u32", largest, largest, T.uint32(0xFFFFFFFF))
    with when(T.And(thread < KEYS, thread % WARP == 0)):
        assign(of_warps[thread // WARP], largest)
    ptx.sync()
    with when(thread < KEYS):
        unit = bind(
            T.reinterpret("float32", T.max(T.max(of_warps[0], of_warps[1]), T.max(of_warps[2], of_warps[3])))
        )
        staged, start = tensors["staged_scales"], offset(block, SCALE_FLOATS)
        assign(staged[start + (K_SCALES + thread)], scales["k"])
        assign(staged[start + (V_RATIOS + thread)], scales["v"] * floats.reciprocal(unit))
        with when(thread < SCALE_FLOATS - V_UNIT):
            assign(staged[start + (V_UNIT + thread)], unit)
