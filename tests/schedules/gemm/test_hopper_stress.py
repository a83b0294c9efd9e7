"""The default Hopper kernels: random layers, repeated runs, several streams, and compute-sanitizer."""

import random

import pytest
import torch
from support import ACTIVATIONS, assert_linear, needs_hopper, needs_sanitizer, sanitize

import tvm_fp8 as fp8

pytestmark = [pytest.mark.gpu, needs_hopper]

DTYPES = torch.float32, torch.float16, torch.bfloat16


def values(rows, columns):
    """Rows and blocks of different sizes, so that a misplaced scale shows."""
    blocks = 0.1 + torch.rand(rows, -(-columns // 128), device="cuda")
    return torch.randn(rows, columns, device="cuda") * blocks.repeat_interleave(128, 1)[:, :columns]


@pytest.mark.parametrize("seed", range(100))
def test_ten_random_shapes_of_a_random_layer(seed):
    draw = random.Random(seed)

    def size(most):
        return int(most ** draw.random())

    n, k = draw.choice([size(9000), 8 * size(1500), 8 * draw.randint(1, 1500)]), 16 * size(600)
    w_as = draw.choice(["e4m3", "e5m2"]), draw.choice(["tensor", "row", (128, 128), (1, 128), (64, 256)])
    x_as = draw.choice([*DTYPES, *["tensor", "row", "row", (1, 128), (1, 128), (128, 128), (3, 384)]])
    x_format, out_dtype = draw.choice(["e4m3", "e5m2"]), draw.choice(DTYPES)
    accumulate, activation = draw.choice(["float32", "fast"]), draw.choice([None] * 6 + [*ACTIVATIONS])
    bias_dtype, residual_dtype = (draw.choice([None] * 3 + [*DTYPES]) for _ in range(2))
    w = fp8.quantize(values(n, k) / k**0.5, *w_as)
    bias = bias_dtype and torch.randn(n).to("cuda", bias_dtype)
    ms = {draw.choice([16, 64, 128, 256]) + 1, draw.randint(1000, 5000)}
    while len(ms) < 10:
        ms.add(size(3000))
    for m in sorted(ms):
        x = values(m, k).to(x_as) if x_as in DTYPES else fp8.quantize(values(m, k), x_format, x_as)
        after = {"activation": activation, "residual": residual_dtype and values(m, n).to(residual_dtype)}
        assert fp8.explain(fp8.linear, x, w)[0].schedule.startswith("hopper")
        got = fp8.linear(x, w, bias, out_dtype, accumulate, **after)
        assert_linear(got, x, w, bias, fast=accumulate == "fast", **after)


@pytest.mark.parametrize(("x_as", "w_as"), [("row", "row"), ((1, 128), (128, 128)), (None, "row")])
def test_the_same_bits_on_every_run_and_on_several_streams_at_once(x_as, w_as):
    w = fp8.quantize(values(2048, 8192), scaling=w_as)
    inputs = [values(m, 8192).bfloat16() for m in (1, 40, 130, 1500)]

    def layer(x):
        return fp8.linear(fp8.quantize(x, scaling=x_as) if x_as else x, w)

    expected, streams = [layer(x) for x in inputs], [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    results = []
    for turn in range(25):
        for nth, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(0 if turn else 50_000_000)  # so that all are queued before any runs
                results.append((layer(inputs[(nth + turn) % 4]), expected[(nth + turn) % 4]))
    torch.cuda.synchronize()
    assert all(torch.equal(*pair) for pair in results)


@needs_sanitizer
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.parametrize("mode", ["row", "fast", "block", "bfloat16", "float32", "mx", "packed"])
def test_clean_under_the_sanitizer(mode, tool):
    sanitize(tool, "sanitized_hopper.py", mode)
