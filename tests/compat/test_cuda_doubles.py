import numpy as np
import pytest
import tvm
from support import HOPPER, run_tir
from tvm import te, tirx
from tvm.target import Target

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import cuda_sources
from tvm_fp8.schedules.rules.apply import apply_rules


def times(factor):
    x = te.placeholder((64,), "float64")
    return te.create_prim_func([x, te.compute((64,), lambda i: x[i] * tirx.const(factor, "float64"))])


def test_stock_tvm_writes_a_small_constant_as_zero():
    scheduled, _ = apply_rules(times(2.0**-53), Target(HOPPER))
    assert "* 0.000000000000000)" in "".join(cuda_sources(tvm.compile(scheduled, Target(HOPPER)).mod))


def test_we_write_its_bits():
    assert str(0x3CA << 52) in "".join(cuda_sources(fp8.compile(times(2.0**-53), HOPPER).mod))


@pytest.mark.parametrize("factor", [2.0**-53, -1e-300, 1 / 3, np.pi * 1e-9, 1e300, 0.5])
def test_products_are_those_of_numpy(factor, target):
    x = np.random.default_rng(0).standard_normal(64)
    got = run_tir(fp8.compile(times(factor), target), target, [x], (64,), "float64")
    np.testing.assert_array_equal(got, x * factor)
