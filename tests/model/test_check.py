"""The import check leaves out LLVM's optimizer where that would take longer than the run."""

import pytest
import torch
from torch import nn

import tvm_fp8 as fp8
from tvm_fp8.model import check
from tvm_fp8.relax import executable


@pytest.mark.parametrize(
    ("layer", "shape", "is_optimized"),
    [
        (lambda: nn.Linear(512, 512), (2, 8, 512), False),
        (lambda: nn.Linear(512, 512), (2, 8192, 512), True),
        (lambda: nn.Conv2d(32, 32, 3), (2, 32, 8, 8), False),
        (lambda: nn.Conv2d(32, 32, 3), (2, 32, 200, 200), True),
    ],
)
def test_only_much_work_is_optimized(layer, shape, is_optimized, monkeypatch):
    def stop(mod, target, **_):
        raise InterruptedError("opt-level" not in target.attrs)

    monkeypatch.setattr(check, "lower", stop)
    monkeypatch.setattr(executable, "lower", stop)
    with pytest.raises(InterruptedError, match=str(is_optimized)):
        fp8.compile_model(layer(), None, "llvm", example_inputs=torch.randn(shape), progress=False)
