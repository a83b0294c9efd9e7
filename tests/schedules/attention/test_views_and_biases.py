"""The options that only compiled models have, on the kernels that take few queries or run on a CPU."""

import random

import pytest
import torch
from attention_reference import check_internal, operand

ROW = "e4m3", "row"
# The axes that the bias has in full, whether it has spans, the group, the width, q, k and v, and options.
CASES = [
    ("b", True, 1, 64, "float32", "float32", {}),
    ("b", True, 3, 128, "bfloat16", ROW, {"window": 50}),
    ("bhq", False, 2, 80, ROW, ROW, {"softcap": 2.0, "causal": True}),
    ("h", False, 4, 7, "float16", "float16", {}),
    ("q", False, 1, 128, "bfloat16", "bfloat16", {}),
]


def draw_bias(axes, batch, heads, queries, keys, device):
    """Some keys are hidden, and so is every key of one row."""
    shape = [size if axis in axes else 1 for axis, size in zip("bhq", (batch, heads, queries), strict=True)]
    bias = 3 * torch.randn(*shape, keys, device=device)
    bias[torch.rand_like(bias) < 0.2] = -torch.inf
    bias[-1, -1, -1] = -torch.inf
    return bias


@pytest.mark.parametrize(("axes", "has_spans", "group", "width", "q_as", "kv_as", "options"), CASES, ids=str)
def test_against_float64(axes, has_spans, group, width, q_as, kv_as, options, device):
    draw, margins = random.Random(width), {"q": (0, 4), "k": (2 * group, 2), "v": (3, 0)}
    torch.manual_seed(width)
    for queries, keys in ((2, 1), (2, 700), (19, 333), (150, 150)):
        q = operand((4, queries, 2 * group, width), q_as, device)
        k, v = (operand((4, keys, 2, width), kv_as, device) for _ in "kv")
        bias, spans = draw_bias(axes, 4, 2 * group, queries, keys, device), None
        if has_spans:
            spans = [[0, 0], [keys, keys + 5], *(sorted(draw.choices(range(keys + 1), k=2)) for _ in "ab")]
            spans = torch.tensor(spans, dtype=torch.int32, device=device)
            key = torch.arange(keys, device=device)
            bias[:, 0, 0][(key < spans[:, :1]) | (key >= spans[:, 1:])] = torch.nan  # none of which is read
        got = check_internal(q, k, v, margins=margins, bias=bias, spans=spans, **options)
        assert torch.equal(got, check_internal(q, k, v, margins=margins, bias=bias, spans=spans, **options))
