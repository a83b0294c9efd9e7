"""Seeded shapes and sets of options, against float64 on the same operands."""

import random

import pytest
import torch
from attention_reference import check, operand

import tvm_fp8 as fp8

DTYPES = ["float32", "float16", "bfloat16"]


def draw_operands(draw):
    def quantized(formats=("e4m3", "e4m3", "e5m2")):
        return draw.choice(formats), draw.choice(["row", "row", "tensor"])

    others = "e4m3", "e4m3", "e5m2", "e4m3fnuz", "e2m1fn"
    return draw.choice(
        [
            *([dtype] * 3 for dtype in (*DTYPES, "bfloat16")),
            *([quantized() for _ in range(3)] for _ in range(4)),
            *([draw.choice(DTYPES), quantized(others), quantized(others)] for _ in range(2)),
        ]
    )


def with_nan_past(x, lengths):
    data = x.data if isinstance(x, fp8.QuantizedTensor) else x
    is_past = torch.arange(data.shape[1], device=data.device) >= lengths[:, None]
    data.view(torch.uint8)[is_past] = 0xFF
    if isinstance(x, fp8.QuantizedTensor) and x.scaling == "row":
        x.scale.view(data.shape[:3])[is_past] = torch.nan
    return x


def try_six_shapes(seed, device, most_tokens):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    held_as, width = draw_operands(draw), draw.choice([64, 64, 128, 128, 128, 256, 80, 96, 160, 24, 7, 300])
    kv_heads, group = draw.choice([1, 2, 3]), draw.choice([1, 1, 2, 3, 4, 7, 20])
    options = {
        "causal": draw.random() < 0.5,
        "scale": draw.choice([None, None, 0.05]),
        "window": draw.choice([None, None, None, 1, 37, 200]),
        "softcap": draw.choice([None, None, None, 2.0, 50.0]),
        "sinks": draw.choice([None, None, operand((kv_heads * group,), draw.choice(DTYPES), device, 3)]),
        "out_dtype": draw.choice(DTYPES),
    }
    lengths_dtype = draw.choice([None, torch.int32, torch.int64])
    for queries in (
        1,
        draw.randint(2, 32),
        draw.randint(33, 129),
        *(draw.randint(1, most_tokens) for _ in range(3)),
    ):
        batch, keys = draw.randint(1, 4), draw.choice([queries, int((4 * most_tokens) ** draw.random())])
        shapes = [(batch, queries, kv_heads * group, width), *[(batch, keys, kv_heads, width)] * 2]
        q, k, v = (operand(*each, device) for each in zip(shapes, held_as, strict=True))
        if lengths_dtype:
            options["lengths"] = torch.randint(keys + 1, (batch,), dtype=lengths_dtype, device=device)
            k, v = (with_nan_past(each, options["lengths"]) for each in (k, v))
        assert torch.equal(check(q, k, v, **options), fp8.attention(q, k, v, **options))


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 50))]
)
def test_on_a_cpu(seed):
    try_six_shapes(seed, "cpu", 140)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(50))
def test_on_a_gpu(seed):
    try_six_shapes(seed, "cuda", 700)
