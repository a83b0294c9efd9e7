"""A call like an earlier one skips the checks, and must still notice whatever differs."""

import sys

import pytest
import torch
from attention_reference import assert_attention, operand
from support import assert_linear

import tvm_fp8 as fp8
from tvm_fp8.runtime import repeats


@pytest.mark.parametrize("scaling", ["row", "mx"])
def test_a_repeated_call_gives_what_the_checked_one_does(scaling, device):
    w, bias = (
        fp8.quantize(torch.randn(48, 64, device=device)),
        torch.randn(48, device=device, requires_grad=True),
    )

    def results(x):
        quantized = fp8.quantize(x, scaling=scaling)
        return quantized.data, quantized.scale, fp8.linear(quantized, w, bias)

    first, second = torch.randn(2, 2, 3, 64, device=device)
    repeats.known.clear()
    expected = results(second)
    repeats.known.clear()
    results(first)
    assert len(repeats.known) == 2
    for got, checked in zip(results(second), expected, strict=True):
        assert got.dtype == checked.dtype and not got.requires_grad
        assert torch.equal(got.view(torch.uint8), checked.view(torch.uint8))


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
def test_calls_that_only_look_alike_are_told_apart(device):
    x, w = torch.randn(64, 64, device=device), fp8.quantize(torch.randn(48, 64, device=device))
    row = torch.randn(48, device=device)
    for _ in range(2):
        for each in (x, x.T, torch.randn(64 * 64 + 1, device=device)[1:].view(64, 64)):
            assert_linear(fp8.linear(each, w, row), each, w, row)
        assert_linear(fp8.linear(x[0], w, row, activation="relu"), x[0], w, row, activation="relu")
        after = {"activation": "relu", "residual": row}
        assert_linear(fp8.linear(x[0], w, **after), x[0], w, **after)
    for sparse in (x.to_sparse(), x.to_sparse_csr()):
        with pytest.raises(TypeError, match="sparse"):
            fp8.linear(sparse, w, row)
    for layout in (torch.strided, torch.jagged):
        with pytest.raises(TypeError, match="nested"):
            fp8.linear(torch.nested.as_nested_tensor([x, x[:3]], layout=layout), w, row)
    with pytest.raises(ValueError, match="accumulate must be"):
        fp8.linear(x, w, row, accumulate=["fast"])


def test_changing_shapes_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(repeats, "MOST_KEPT", 8)
    for m in range(1, 30):
        fp8.quantize(torch.ones(m, 64))
    assert 0 < len(repeats.known) <= 8


def test_a_repeat_skips_the_checks_and_still_refuses_what_they_would(device, monkeypatch):
    x, w = torch.randn(3, 64, device=device), fp8.quantize(torch.randn(48, 64, device=device))
    bias = torch.randn(48, device=device, requires_grad=True)
    expected = fp8.linear(x, w, bias)
    with monkeypatch.context() as patch:
        patch.delattr(sys.modules["tvm_fp8.runtime.linear"], "plan_linear")
        assert torch.equal(fp8.linear(x, w, bias), expected)
    for wrong in (bias[:32], bias[None]):
        with pytest.raises(ValueError, match="bias must have the shape"):
            fp8.linear(x, w, wrong)
    elsewhere = "meta" if device == "cpu" else "cpu"
    with pytest.raises(ValueError, match="bias is on"):
        fp8.linear(x, w, bias.to(elsewhere))
    w.scale.data = w.scale * 2
    assert_linear(fp8.linear(x, w, bias), x, w, bias)


@pytest.mark.parametrize("held_as", ["float16", ("e4m3", "row")], ids=str)
def test_attention_repeats_and_still_refuses_what_it_would(held_as, device, monkeypatch):
    q, k, v = (operand((2, tokens, 2, 64), held_as, device) for tokens in (3, 40, 40))
    sinks = torch.randn(2, device=device)
    fp8.attention(q, v, k, window=1, sinks=sinks)
    with monkeypatch.context() as patch:
        patch.delattr(sys.modules["tvm_fp8.runtime.attention"], "plan_attention")
        got = fp8.attention(q, k, v, window=1, sinks=sinks)
    assert_attention(got, q, k, v, window=1, sinks=sinks)
    for window in (True, 1.0):
        with pytest.raises(TypeError, match="window must be an integer"):
            fp8.attention(q, k, v, window=window, sinks=sinks)
    with pytest.raises(ValueError, match="v has the shape"):
        fp8.attention(q, k, q, window=1, sinks=sinks)
    with pytest.raises(TypeError, match="lengths"):
        fp8.attention(q, k, v, window=1, lengths=sinks)


def test_a_cpu_checks_the_lengths_of_each_call():
    x = torch.ones(1, 3, 1, 8)
    fp8.attention(x, x, x, lengths=torch.tensor([3]))
    with pytest.raises(ValueError, match="lengths holds 4"):
        fp8.attention(x, x, x, lengths=torch.tensor([4]))
