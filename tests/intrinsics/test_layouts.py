from tvm_fp8.intrinsics.layouts import a_fragment_position, accumulator_position, swizzled


def test_accumulators_cover_a_tile_once():
    positions = [accumulator_position(thread, index) for thread in range(128) for index in range(16)]
    assert sorted(positions) == [(row, column) for row in range(64) for column in range(32)]


def test_fragments_match_the_ptx_manual():
    """Thread 37 is lane 5 of warp 1: group 1, second in its group."""
    assert [accumulator_position(37, i) for i in range(5)] == [(17, 2), (17, 3), (25, 2), (25, 3), (17, 10)]
    assert [a_fragment_position(37, i) for i in range(4)] == [(17, 2), (25, 2), (17, 10), (25, 10)]


def test_the_swizzle_spreads_a_column_over_all_banks_and_permutes_each_row():
    assert sorted(swizzled(row, 32) for row in range(8)) == list(range(0, 128, 16))
    assert all(sorted(swizzled(row, byte) for byte in range(128)) == list(range(128)) for row in range(16))
