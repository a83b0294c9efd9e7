import re

import numpy as np
import pytest
import tvm
from support import HOPPER, run_tir
from tvm import te, tirx
from tvm.target import Target

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import cuda_sources
from tvm_fp8.schedules.rules.apply import apply_rules

WIDE_READ = re.compile(r"\*\(ushort\d\*\)")


def masked_matmul():
    a, b, mask = te.placeholder((6, 16)), te.placeholder((16, 6)), te.placeholder((6, 6), "bool")
    k = te.reduce_axis((0, 16))
    sums = te.compute((6, 6), lambda i, j: te.sum(a[i, k] * b[k, j], k))
    out = te.compute((6, 6), lambda i, j: sums[i, j] + tirx.Select(mask[i, j], 100.0, 0.0))
    return te.create_prim_func([a, b, mask, out])


def test_stock_tvm_reads_two_bytes_for_each_boolean():
    scheduled, _ = apply_rules(masked_matmul(), Target(HOPPER))
    assert WIDE_READ.search("".join(cuda_sources(tvm.compile(scheduled, Target(HOPPER)).mod)))


def test_we_read_them_one_by_one():
    assert not WIDE_READ.search("".join(cuda_sources(fp8.compile(masked_matmul(), HOPPER).mod)))


@pytest.mark.gpu
def test_it_is_right_on_a_gpu():
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype(np.float32) for shape in ((6, 16), (16, 6)))
    mask = random.random((6, 6)) < 0.5
    got = run_tir(fp8.compile(masked_matmul(), "cuda"), "cuda", [a, b, mask], (6, 6), "float32")
    np.testing.assert_array_equal(got, a @ b + 100 * mask)
