"""The options that compiled models use, for few queries and for many, against float64."""

import pytest
import torch
from attention_reference import check_internal, operand

BF16, ROW, TENSOR = "bfloat16", ("e4m3", "row"), ("e4m3", "tensor")
SIZES = (3, 700), (40, 40), (200, 333)  # of queries and keys
MARGINS = {"q": (0, 4), "k": (4, 2), "v": (6, 0)}


def operands(held_as, queries, keys, device, width=64, batch=3):
    torch.manual_seed(queries)
    shapes = (batch, queries, 4, width), *[(batch, keys, 2, width)] * 2
    return [operand(*each, device) for each in zip(shapes, held_as, strict=True)]


def on_each_device(cases, on_cpu):
    """A CPU, whose kernels treat all dtypes alike, takes only the first few."""
    return [
        *(pytest.param(*case, "cpu") for case in cases[:on_cpu]),
        *(pytest.param(*case, "cuda", marks=pytest.mark.gpu) for case in cases),
    ]


BIASES = [
    ([BF16, ROW, ROW], 64, "bhq", {"causal": True, "softcap": 5.0, "margins": MARGINS}),
    (["float16"] * 3, 7, "h", {"margins": MARGINS}),
    (["float16"] * 3, 64, "hq", {"margins": MARGINS}),
    ([BF16] * 3, 128, "b", {"window": 150}),
    ([ROW] * 3, 128, "bq", {"margins": MARGINS}),
    ([TENSOR] * 3, 80, "h", {"causal": True}),
    (["float32"] * 3, 64, "", {}),
]


@pytest.mark.parametrize(("held_as", "width", "axes", "options", "on"), on_each_device(BIASES, 2), ids=str)
def test_a_bias_with_hidden_keys_and_huge_rows(held_as, width, axes, options, on):
    for queries, keys in SIZES:
        full = {"b": 3, "h": 4, "q": queries}
        bias = 3 * torch.randn(*(size if axis in axes else 1 for axis, size in full.items()), keys, device=on)
        bias[torch.rand_like(bias) < 0.3] = bias[..., 100:300] = -torch.inf
        rows = bias.view(-1, keys)
        rows[1::5], rows[2::7] = -torch.inf, -(2.0**90)
        check_internal(*operands(held_as, queries, keys, on, width), bias=bias, **options)


SPANS = [
    ([BF16] * 3, 64, {"margins": MARGINS}),
    (["float16"] * 3, 128, {"causal": True}),
    ([ROW] * 3, 128, {"window": 100}),
    ([BF16, ROW, ROW], 256, {"causal": True}),
]


@pytest.mark.parametrize(("held_as", "width", "options", "on"), on_each_device(SPANS, 2), ids=str)
def test_spans_decide_where_a_bias_counts(held_as, width, options, on):
    for queries, keys in SIZES:
        pairs = [keys, keys], [keys // 3] * 2, [0, keys], [keys // 2, keys - 7], [0, 0], [-5, 9999], [30, 10]
        spans = torch.tensor(pairs, dtype=torch.int32, device=on)
        bias, key = 3 * torch.randn(len(pairs), 1, 1, keys, device=on), torch.arange(keys, device=on)
        bias[..., ::3] = -torch.inf
        bias[:, 0, 0][key < spans[:, :1]] = torch.nan
        q, k, v = operands(held_as, queries, keys, on, width, len(pairs))
        check_internal(q, k, v, bias=bias, spans=spans, **options)
