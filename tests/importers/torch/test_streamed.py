"""The original runs in float32 with no copy of its weights."""

import copy
import functools

import pytest
import torch
from tiny_models import tiny
from torch import nn
from transformers.pytorch_utils import Conv1D

import tvm_fp8 as fp8
from tvm_fp8.importers.torch import streamed
from tvm_fp8.importers.torch.original import MainOutput, example_inputs
from tvm_fp8.importers.torch.sources import open_source
from tvm_fp8.importers.torch.streamed import Streamed, hold_weights
from tvm_fp8.torch.layer import Linear


class EveryUse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear, self.transposed = nn.Embedding(70, 64), nn.Linear(64, 64), Conv1D(64, 64)
        self.attention, self.lstm = nn.MultiheadAttention(64, 2), nn.LSTM(64, 64)
        self.convolution, self.branch = nn.Conv1d(64, 64, 3, padding=1), nn.Linear(64, 64)

    def forward(self, ids):
        x = self.transposed(self.linear(self.table(ids)))
        x = self.lstm(self.attention(x, x, x)[0])[0]
        x = self.linear(self.convolution(x.mT).mT) * self.linear.weight[3]
        x = torch.cond(x.sum() > 0, self.branch, torch.sin, (x,))
        return x @ self.table.weight.T + (self.linear.weight @ self.transposed.weight).mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_it_gives_what_a_float32_copy_gives(dtype, device, monkeypatch):
    monkeypatch.setitem(streamed._WIDENED_AT_ONCE, device, 1000)
    module, ids = EveryUse().to(device, dtype), torch.randint(70, (3, 5))
    original = MainOutput(open_source(module, ids))
    assert all(isinstance(each, Streamed) == (each.ndim > 1) for each in original.inner.parameters())
    with torch.compiler.set_stance("force_eager"):
        expected = copy.deepcopy(module).to("cpu", torch.float32).eval()(ids)
    torch.testing.assert_close(original(ids), expected)
    with pytest.raises(IndexError):
        original(ids + 70)
    hold_weights(original.inner)
    assert {type(each) for each in original.inner.parameters()} == {nn.Parameter}
    torch.testing.assert_close(original(ids), expected)


@pytest.mark.parametrize("is_fp8", [False, True])
@torch.no_grad()
def test_a_checkpoints_weights_come_from_its_file(is_fp8, tmp_path):
    tiny("square", depth=1).save_pretrained(folder := tmp_path / "wide")
    if is_fp8:
        fp8.torch.quantize_checkpoint(folder, folder := tmp_path / "fp8")
    source = open_source(folder, None)
    held = [*source.module.parameters(), *source.module.buffers()]
    assert all(id(each) in source.remappers for each in held if each.numel() >= streamed.LEAST_STREAMED)

    expected = fp8.torch.load_checkpoint(folder)
    for layer in (each for each in expected.modules() if isinstance(each, Linear)):
        layer.forward = functools.partial(nn.functional.linear, weight=layer.weight.clone())
    got = MainOutput(source)(*example_inputs(source))
    torch.testing.assert_close(got, expected(**source.examples).logits, atol=1e-4, rtol=1e-4)
