import numpy as np
import pytest
from support import HOPPER, run_tir, thread_by_thread
from tvm import s_tir, te, tirx, topi
from tvm.s_tir import dlight
from tvm.target import Target

import tvm_fp8 as fp8
from tvm_fp8.compat.sliced_epilogues import slices_a_reduction
from tvm_fp8.schedules.rules.apply import apply_rules
from tvm_fp8.support.search import find

X = np.random.default_rng(0).standard_normal((8, 2, 4), np.float32)


def sums_then(columns):
    x, k = te.placeholder(X.shape), te.reduce_axis((0, 4))
    sums = te.compute((8, 2), lambda i, j: te.sum(x[i, j, k], k))
    return te.create_prim_func([x, te.compute((8, columns), lambda i, j: sums[i, j] + 1, "out")])


def test_stock_dlight_has_two_blocks_write_each_output():
    func = dlight.gpu.Reduction().apply(sums_then(1), Target(HOPPER), False).mod["main"]
    (blocks,) = [each for each in find(func, tirx.For) if "blockIdx" in str(each.thread_binding)]
    assert blocks.extent == 16 and "out" in [each.name_hint for each in find(blocks, s_tir.SBlock)]


def test_a_slice_gets_a_kernel_of_its_own():
    func, (choice,) = apply_rules(sums_then(1), Target(HOPPER))
    assert choice.schedule == "dlight Fallback"
    got = run_tir(thread_by_thread(func), "llvm", [X], (8, 1), "float32")
    np.testing.assert_allclose(got, X.sum(-1)[:, :1] + 1, atol=1e-6)


def test_whole_reductions_keep_the_faster_rules():
    x = te.placeholder((tirx.Var("n", "int64"), 1, 64))
    whole = [x, topi.nn.softmax(x)], [x, x - topi.sum(x, -1, keepdims=True)]
    assert not any(map(slices_a_reduction, [sums_then(2), *map(te.create_prim_func, whole)]))


@pytest.mark.gpu
def test_it_is_right_on_a_gpu():
    got = run_tir(fp8.compile(sums_then(1), "cuda"), "cuda", [X], (8, 1), "float32")
    np.testing.assert_allclose(got, X.sum(-1)[:, :1] + 1, atol=1e-6)
