"""Convolutions that users write in TE reach our kernels, and what only looks like one does not."""

import numpy as np
import pytest
import torch
from references import E2M5
from support import HOPPER, run_tir
from tvm import te, tirx, topi

import tvm_fp8 as fp8

E4M3 = "float8_e4m3fn"


def small_integers(*shape):
    return np.random.default_rng(0).integers(-2, 3, shape).astype(np.float32)


def schedules(executable):
    return {choice.schedule.split()[0].split("_")[0] for choice in fp8.explain(executable)}


def family(device):
    return (
        {"cpu"}
        if device == "cpu"
        else {"hopper"}
        if torch.cuda.get_device_capability() == (9, 0)
        else {"mma"}
    )


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_topis_convolutions(layout, is_free, device, target):
    x, w = small_integers(2, 64, 11, 9), small_integers(48, 64, 3, 2)
    expected = torch.conv2d(
        torch.nn.functional.pad(torch.tensor(x), (0, 2, 1, 1)), torch.tensor(w), None, (2, 1), 0, (1, 2)
    ).numpy()
    shape = (te.var("batch"), 64, te.var("height"), te.var("width")) if is_free else x.shape
    if layout == "NHWC":
        x, w, expected = x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0), expected.transpose(0, 2, 3, 1)
        shape = shape[0], *shape[2:], shape[1]
    image, filters = te.placeholder(shape, E4M3, "image"), te.placeholder(w.shape, E4M3, "filters")
    out = getattr(topi.nn, f"conv2d_{layout.lower()}")(
        image, filters, (2, 1), (1, 0, 1, 2), (1, 2), "float32"
    )
    executable = fp8.compile([image, filters, out], target)
    assert schedules(executable) == family(device)
    assert "filters" in fp8.explain(executable)[0].declined
    inputs = [np.ascontiguousarray(each).astype(E4M3) for each in (x, w)]
    np.testing.assert_array_equal(run_tir(executable, target, inputs, expected.shape, "float32"), expected)


def by_hand(dtype=E4M3, out_dtype="float32", is_inside=None, fill=0, channel=lambda c, f: c):
    """In one dimension, with channels last, a bias, a residual and relu."""
    x, w = te.placeholder((3, 50, 128), dtype), te.placeholder((128, 5, 128), dtype)
    bias, residual = te.placeholder((128,)), te.placeholder((3, 50, 128))
    tap, c = te.reduce_axis((0, 5)), te.reduce_axis((0, 128))

    def total(n, i, f):
        at = i + tap - 4
        value = x[n, at, channel(c, f)].astype("float32")
        value = tirx.if_then_else(is_inside(at) if is_inside else at >= 0, value, tirx.const(fill, "float32"))
        return te.sum(value * w[f, tap, c].astype("float32"), [c, tap])

    sums = te.compute((3, 50, 128), total)
    out = te.compute(
        sums.shape,
        lambda n, i, f: tirx.max(sums[n, i, f] * 0.25 + bias[f] + residual[n, i, f], 0.0).astype(out_dtype),
    )
    return [x, w, bias, residual, out]


def run_by_hand(executable, target, stored, out_dtype, change=lambda padded: None):
    x, w, bias, residual = map(small_integers, (3, 128, 128, 3), (50, 5, 1, 50), (128, 128, 1, 128))
    padded, bias = torch.nn.functional.pad(torch.tensor(x).mT, (4, 0)), bias.ravel()
    change(padded)
    expected = np.maximum(torch.conv1d(padded, torch.tensor(w).mT).mT.numpy() / 4 + bias + residual, 0)
    got = run_tir(executable, target, [stored(x), stored(w), bias, residual], expected.shape, out_dtype)
    np.testing.assert_array_equal(got.astype(np.float32), expected.astype(out_dtype).astype(np.float32))


@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(E4M3, "float16"), (E4M3, E4M3), ("float16", E4M3), (E2M5, "float32")], ids=str
)
def test_a_causal_convolution_with_an_epilogue(dtype, out_dtype, device, target):
    is_custom = dtype is E2M5
    executable = fp8.compile(by_hand(fp8.register(dtype) if is_custom else dtype, out_dtype), target)
    assert schedules(executable) == ({"mma"} if is_custom and device == "cuda" else family(device))
    assert "copied" not in fp8.explain(executable)[0].declined
    run_by_hand(
        executable, target, lambda x: fp8.encode(x, dtype) if is_custom else x.astype(dtype), out_dtype
    )


def test_16_bits_reach_wgmma():
    assert schedules(fp8.compile(by_hand("bfloat16"), HOPPER)) == {"hopper"}


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({"fill": 1}, lambda padded: padded[..., :4].fill_(1), "its padding is not zero"),
        ({"is_inside": lambda at: at >= 2}, lambda padded: padded[..., :6].zero_(), "reads past an edge"),
        (
            {"is_inside": lambda at: tirx.all(at >= 0, at < 48)},
            lambda padded: padded[..., -2:].zero_(),
            "its padding follows no bound",
        ),
        ({"channel": lambda c, f: 127 - c}, lambda padded: padded.copy_(padded.flip(1)), "all its channels"),
    ],
)
def test_a_near_miss_is_declined_and_still_right(options, change, reason):
    executable = fp8.compile(by_hand(**options), "llvm")
    assert reason in fp8.explain(executable)[0].declined
    run_by_hand(executable, "llvm", lambda x: x.astype(E4M3), "float32", change)
