import runpy
from pathlib import Path

import numpy as np
import pytest
import tvm
from by_hand import on_wgmma
from support import HOPPER, blocks_per_sm, kernels_of, run_tir

import tvm_fp8 as fp8

# The path, the operands, the stages of the pipeline, and the instruction that it must give.
CASES = [
    ("native", "e4m3", "e5m2", 1, "QGMMA.64x64x32.F32.E4M3.E5M2"),
    ("native", "e4m3", "e4m3", 3, "QGMMA.64x64x32.F32.E4M3.E4M3"),
    ("shared", "e4m3", "bfloat16", 1, "HGMMA.64x128x16.F32.BF16"),
    ("shared", "float16", "float16", 4, "HGMMA.64x128x16.F32"),
    ("register", "e4m3", "float16", 1, "HGMMA.64x128x16.F32"),
    ("register", "bfloat16", "e5m2", 1, "HGMMA.64x128x16.F32.BF16"),
    ("direct", "e5m2", "bfloat16", 1, "HGMMA.64x128x16.F32.BF16"),
]
each_case = pytest.mark.parametrize(("cast", "a", "b", "stages", "instruction"), CASES, ids=str)


def compiled(*args, **options):
    with tvm.transform.PassContext(config={"tirx.use_async_copy": True}):
        return fp8.compile(on_wgmma(*args, HOPPER, **options), HOPPER)


@each_case
def test_the_sums_stay_in_registers(cast, a, b, stages, instruction, tmp_path):
    (code,) = kernels_of(compiled(cast, a, b, stages=stages), "sm_90a", tmp_path)
    assert instruction in code and ("LDGSTS" in code) == (stages > 1)


@pytest.mark.gpu
@each_case
def test_small_integers_are_exact(cast, a, b, stages, instruction):
    x, w = (np.random.default_rng(rows).integers(-3, 4, (rows, 512)) for rows in (256, 384))
    inputs = [each.astype("f4").astype(fp8.get_format(name).name) for each, name in ((x, a), (w, b))]
    got = run_tir(compiled(cast, a, b, stages=stages), "cuda", inputs, (256, 384), "float32")
    np.testing.assert_array_equal(got, x @ w.T)


def test_two_blocks_of_the_timed_schedule_share_an_sm(tmp_path):
    by_hand = runpy.run_path(str(Path(__file__).parents[2] / "scripts/time_wgmma_intrinsic.py"))["by_hand"]
    (code,) = kernels_of(fp8.compile(by_hand(HOPPER), HOPPER), "sm_90a", tmp_path)
    assert blocks_per_sm(code, threads=256) == 2


@pytest.mark.parametrize(("depth", "stages"), [(128, 1), (256, 1), (512, 3)])
def test_an_unrolled_loop_keeps_all_its_products(depth, stages, tmp_path):
    executable = compiled("native", "e4m3", "e4m3", size=(128, 128, depth), stages=stages)
    (code,) = kernels_of(executable, "sm_90a", tmp_path)
    assert code.count("QGMMA.64x64x32") == 2 * depth // 32
    assert code.count("FADD") == 64 * depth // 128


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [128, 256])
def test_a_short_sum_is_exact(depth):
    x, w = np.random.default_rng(0).integers(-3, 4, (2, 128, depth)).astype("f4")
    inputs, size = [each.astype("float8_e4m3fn") for each in (x, w)], (128, 128, depth)
    got = run_tir(compiled("native", "e4m3", "e4m3", size=size), "cuda", inputs, size[:2], "float32")
    np.testing.assert_array_equal(got, x @ w.T)


@pytest.mark.gpu
def test_a_long_sum_keeps_the_bits_that_the_fp8_instruction_drops():
    x, w = np.ones((2, 128, 4096), "f4")
    x[:, :128] = w[:, :128] = 256
    inputs, size = [each.astype("float8_e4m3fn") for each in (x, w)], (128, 128, 4096)
    got = run_tir(compiled("native", "e4m3", "e4m3", size=size), "cuda", inputs, size[:2], "float32")
    np.testing.assert_array_equal(got, x @ w.T)
