import numpy as np
import pytest
import tvm
from references import E2M5, name_of
from support import HOPPER, assert_same_floats, tvm_device
from tvm import te, tirx

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import cuda_sources


def test_stock_tvm_takes_a_nan_for_a_number():
    x = te.placeholder((4,), "float8_e4m3fn")
    func = te.create_prim_func([x, te.compute((4,), lambda i: x[i] - x[i])])
    assert isinstance(func.body.block.body.body.block.body.value, tirx.FloatImm)


@pytest.mark.parametrize("fmt", [fp8.get_format("e4m3"), fp8.get_format("e5m2"), E2M5], ids=name_of)
def test_ours_keeps_every_operation(fmt, target):
    x, values = (
        te.placeholder((4,), dtype := fp8.register(fmt)),
        np.array([np.nan, -1, fmt.min_subnormal, 3], "f4"),
    )
    zero, three = fp8.const(0, dtype), fp8.const(3, dtype)
    cases = [
        (lambda i: tirx.Select(x[i] != x[i], zero, x[i]), np.nan_to_num(values)),
        (lambda i: tirx.Select(tirx.EQ(x[i], x[i]), three, zero), [0, 3, 3, 3]),
        (lambda i: tirx.Select(tirx.Not(x[i] < zero), three, zero), [3, 0, 3, 3]),
        (lambda i: x[i] - x[i], values - values),
        (lambda i: tirx.Mul(x[i], zero), values * 0),
        (lambda i: x[i] / x[i], values / values),
        (lambda i: (x[i] + three) - three, fp8.decode(fp8.encode(values + 3, fmt), fmt) - 3),
    ]
    outputs = [te.compute((4,), function, f"out{nth}") for nth, (function, _) in enumerate(cases)]
    tensors = [tvm.runtime.tensor(fp8.encode(values, fmt), tvm_device(target)) for _ in range(8)]
    fp8.compile([x, *outputs], target)(*tensors)
    for got, (_, expected) in zip(tensors[1:], cases, strict=True):
        assert_same_floats(fp8.decode(got.numpy(), fmt), expected)


def test_a_difference_on_a_gpu_reads_its_operand():
    x = te.placeholder((4,), fp8.register(E2M5), "x")
    (source,) = cuda_sources(fp8.compile([x, te.compute((4,), lambda i: x[i] - x[i])], HOPPER).mod)
    assert "x_ptr[" in source
