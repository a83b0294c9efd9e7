"""The formulas here are the PTX manual's, from "Matrix Fragments for mma.m16n8k16" and "m16n8k32"."""

import itertools

import pytest

from tvm_fp8.intrinsics import mma
from tvm_fp8.intrinsics.layouts import (
    PAIRS,
    QUADS,
    accumulator_owner,
    accumulator_position,
    row_for_quads,
    shared_offset,
    swizzled,
)

LANES = [(lane, lane >> 2, lane % 4) for lane in range(32)]  # with groupID and threadID_in_group


def b_position(layout, lane, half, i):
    """The k and column of element i of B, in the registers that `mma.multiply` gives to one instruction."""
    register = (half, half + 2)[i // layout.run]
    row, k = layout.position(lane, register * layout.run + i % layout.run)
    return k, row - 8 * half


def test_m16n8k16_of_16_bit_values():
    for (lane, group, thread), half in itertools.product(LANES, range(2)):
        for i in range(8):
            row = group if i < 2 or 4 <= i < 6 else group + 8
            assert PAIRS.position(lane, i) == (row, thread * 2 + (i & 1) + (8 if i >= 4 else 0))
        for i in range(4):
            assert b_position(PAIRS, lane, half, i) == (thread * 2 + (i & 1) + (8 if i >= 2 else 0), group)


def test_m16n8k32_of_8_bit_values():
    for (lane, group, thread), half in itertools.product(LANES, range(2)):
        for i in range(16):
            row = group if i < 4 or 8 <= i < 12 else group + 8
            assert QUADS.position(lane, i) == (row, thread * 4 + (i & 3) + (16 if i >= 8 else 0))
        for i in range(8):
            assert b_position(QUADS, lane, half, i) == (thread * 4 + (i & 3) + (16 if i >= 4 else 0), group)


def test_the_accumulators_of_two_instructions_side_by_side():
    for (lane, group, thread), half, i in itertools.product(LANES, range(2), range(4)):
        expected = group if i < 2 else group + 8, 8 * half + thread * 2 + (i & 1)
        assert PAIRS.position(lane, 4 * half + i) == expected


@pytest.mark.parametrize("layout", [PAIRS, QUADS])
def test_owner_is_the_inverse_of_position(layout):
    held = list(itertools.product(range(32), range(16)))
    assert [layout.owner(*layout.position(*each)) for each in held] == held


@pytest.mark.parametrize(("layout", "size"), [(PAIRS, 2), (QUADS, 1)])
@pytest.mark.parametrize(("is_b", "registers"), [(False, [0, 1, 2, 3]), (True, [0, 2, 1, 3])])
def test_ldmatrix_gives_a_fragment(layout, size, is_b, registers):
    """Lanes 8m to 8m + 7 give the rows of matrix m, and lane i gets word i % 4 of row i // 4."""
    for (lane, group, thread), matrix in itertools.product(LANES, range(4)):
        row, byte = mma.ldmatrix_source(8 * matrix + group, is_b)
        assert layout.position(lane, registers[matrix] * layout.run) == (row, (byte + 4 * thread) // size)


def test_a_transposing_ldmatrix_gives_quads_from_reordered_rows():
    """There a lane gets rows 2t and 2t + 1 of each matrix of 8 rows."""
    k_in_row = {row_for_quads(k): k for k in range(64)}
    for thread, start in itertools.product(range(4), range(0, 64, 16)):
        got = [k_in_row[start + 8 * matrix + 2 * thread + i] for matrix in range(2) for i in range(2)]
        assert got == list(range(start + 4 * thread, start + 4 * thread + 4))


@pytest.mark.parametrize("row_bytes", [64, 128, 256])
def test_no_access_to_an_mma_tile_has_a_bank_conflict(row_bytes):
    def covers_every_bank(chunks):
        return sorted(shared_offset(*chunk, row_bytes) % 128 for chunk in chunks) == list(range(0, 128, 16))

    chunks = list(itertools.product(range(64), range(0, row_bytes, 16)))
    assert sorted(shared_offset(*chunk, row_bytes) for chunk in chunks) == list(range(0, 64 * row_bytes, 16))
    for eight in (chunks[first : first + 8] for first in range(0, len(chunks), 8)):
        assert covers_every_bank(eight) and covers_every_bank((row_for_quads(k), byte) for k, byte in eight)
    for top, byte in chunks:
        if top % 8 == 0:
            assert covers_every_bank((top + row, byte) for row in range(8))
        if top % 4 == byte % 32 == 0 and row_bytes > 64:
            assert covers_every_bank((top + row, byte + half) for row in range(4) for half in (0, 16))


def test_wgmma_accumulators_cover_a_tile_once():
    positions = [accumulator_position(thread, index) for thread in range(128) for index in range(16)]
    assert sorted(positions) == [(row, column) for row in range(64) for column in range(32)]


def test_wgmma_fragments():
    """Thread 37 is lane 5 of warp 1: group 1, second in its group."""
    assert [accumulator_position(37, i) for i in range(5)] == [(17, 2), (17, 3), (25, 2), (25, 3), (17, 10)]
    assert [accumulator_position(37, 2 * i) for i in range(4)] == [(17, 2), (25, 2), (17, 10), (25, 10)]
    assert all(
        accumulator_owner(*accumulator_position(t, i)) == (t, i) for t in range(128) for i in range(64)
    )


def test_the_swizzle_spreads_a_column_over_all_banks_and_permutes_each_row():
    assert sorted(swizzled(row, 32) for row in range(8)) == list(range(0, 128, 16))
    assert all(sorted(swizzled(row, byte) for byte in range(128)) == list(range(128)) for row in range(16))
