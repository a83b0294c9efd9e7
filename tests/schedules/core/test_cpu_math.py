import numpy as np
import pytest
import torch
from tvm.script import tirx as T

from tvm_fp8.compat.script_parser import script
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.schedules.core.cpu_math import CPU_OPERATIONS

SIZE = 2**14


@pytest.mark.parametrize("name", ["exp", "sigmoid", "tanh", "erf", "rsqrt", "relu"])
def test_within_a_few_roundings_of_float64(name):
    @script
    def kernel(x: T.Buffer((SIZE,), "float32"), y: T.Buffer((SIZE,), "float32")):
        for step in range(SIZE // 8):
            y[T.Ramp(step * 8, 1, 8)] = CPU_OPERATIONS[name](x[T.Ramp(step * 8, 1, 8)])

    x = torch.cat(
        [torch.linspace(-6, 6, SIZE // 2), torch.randn(SIZE // 2) * torch.logspace(-30, 3, SIZE // 2)]
    )
    x[:9] = torch.tensor([0, np.nan, np.inf, -np.inf, 88.7, 88.8, -87, -100, 3e38])
    y = torch.empty(SIZE)
    build(kernel.with_attr("global_symbol", "main"), resolve_target("llvm"))(x, y)
    expected = getattr(torch, name)(x.double()).float()
    torch.testing.assert_close(y, expected, rtol=1e-6, atol=1e-38, equal_nan=True)
