"""What only the wgmma kernel has: staged pages, and pairs of tiles."""

import pytest
import torch
from attention_reference import assert_attention, check, check_internal, operand, reference
from support import HOPPER, encoding, needs_hopper

import tvm_fp8 as fp8
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import Attention
from tvm_fp8.runtime.attention import run_attention
from tvm_fp8.runtime.paged_cache import Batch, PagedCache
from tvm_fp8.runtime.tensors import wrap
from tvm_fp8.schedules.core.variant import variant_for

BF16, ROW = "bfloat16", encoding()


def paged(q, kv, width, page_tokens, **options):
    options |= {"causal": True, "lengths_dtype": "int32", "page_tokens": page_tokens}
    return Attention(6, 2, width, q, kv, kv, "float32", width**-0.5, **options)


@pytest.mark.parametrize(("queries", "batch"), [(32, 1), (33, 1), (128, 128), (131, 4), (132, 4)])
def test_packed_queries_go_to_wgmma_just_when_they_have_scratch(queries, batch):
    op, sizes = paged(BF16, ROW, 128, 16), (queries, 8, batch, 100)
    family = variant_for(sizes, op.variants(resolve_target(HOPPER))).family
    has_scratch = op.operands(*sizes)["staged_k"].shape != (0,)
    assert (family == "attention_hopper") == has_scratch == (queries >= 33 * batch)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    ("q_held_as", "held_as", "width", "page_tokens", "options"),
    [
        (ROW, ROW, 128, 16, {}),
        (ROW, encoding("e5m2"), 80, 48, {"window": 300}),
        (BF16, ROW, 128, 16, {"softcap": 20.0}),
        ("float16", ROW, 256, 32, {}),
        (BF16, BF16, 64, 16, {"window": 40}),
    ],
    ids=str,
)
def test_prefill_from_pages(q_held_as, held_as, width, page_tokens, options):
    """Among 40 sequences, some have no new token or one, and the pool's other slots hold NaN."""
    torch.manual_seed(width)
    counts, lengths = [700, 0, 1, 128, 129, 384, 20, 0] * 5, [700, 9, 960, 128, 900, 901, 20, 0] * 5
    columns = 960 // page_tokens
    k, v = (operand((sum(lengths), 2, width), BF16, "cuda") for _ in "kv")
    cache = PagedCache(k, 40 * columns, page_tokens, held_as)
    for pool in cache.pools.values():
        pool.value.view(torch.uint8).fill_(0xFF)
    table = torch.randperm(40 * columns).view(40, columns)

    def batch(new):
        tensors = torch.tensor(new).cumsum(0), torch.tensor(lengths), table
        return Batch(*(each.int().cuda() for each in tensors))

    def held(x, held_as):
        return x.to(getattr(torch, held_as)) if isinstance(held_as, str) else fp8.quantize(x, held_as.format)

    cache.append(k, v, batch(lengths))
    q = operand((sum(counts), 6, width), BF16, "cuda")
    own = held(q, q_held_as)
    inputs = {"q": own} if isinstance(q_held_as, str) else {"q": own.data, "q_scale": own.scale}
    inputs = {name: wrap(each, name) for name, each in inputs.items()} | cache.pools | batch(counts).tensors()
    got = run_attention(paged(q_held_as, held_as, width, page_tokens, **options), inputs)
    for out, *operands in zip(
        got.split(counts), q.split(counts), k.split(lengths), v.split(lengths), strict=True
    ):
        if len(out):
            operands = map(held, (each[None] for each in operands), (q_held_as, held_as, held_as))
            assert_attention(out[None], *operands, in_fp8=q_held_as == ROW, causal=True, **options)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("options", [{}, {"window": 700, "softcap": 30.0}], ids=str)
def test_equal_scales_among_others(options):
    """Tiles are paired only where both have the same positive scales."""
    torch.manual_seed(0)

    def with_scales(changes):
        scale = torch.full((2, 2600, 2, 1), 0.25, device="cuda")
        for keys, factor in changes:
            scale[:, keys] *= factor
        codes = (torch.randn(2, 2600, 2, 128, device="cuda") / scale).to(torch.float8_e4m3fn)
        return fp8.QuantizedTensor(codes, scale.view(-1, 1))

    k = with_scales([(300, 0.125), (slice(1064, 1448), 2), (slice(1800, 2200), -1)])
    v = with_scales([(700, 0.125), (slice(2216, None), 0.5), (slice(296), -1)])
    check(operand((2, 900, 4, 128), ("e4m3", "row"), "cuda"), k, v, **options)


BY_TENSOR = "e4m3", "tensor"


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(("width", "v_format"), [(128, "e4m3"), (64, "e5m2"), (80, "e4m3")])
def test_each_weight_of_a_pair(width, v_format):
    """Each column of v picks one key, so the outputs are the weights. Each is compared with the largest."""
    q, k = (operand((1, 256, 2, width), BY_TENSOR, "cuda", spread) for spread in (1, 1.5))
    picks = torch.eye(256, 256 + width, device="cuda")[None, :, None].expand(1, -1, 2, -1)
    values = [
        fp8.quantize(picks[..., first : first + width].contiguous(), v_format, "tensor")
        for first in range(0, 256, width)
    ]
    got = torch.cat([fp8.attention(q, k, v) for v in values], -1).double()
    exact = torch.cat([reference(q, k, v)[0] for v in values], -1)
    torch.testing.assert_close(got.sum(-1), exact.sum(-1), rtol=2**-7, atol=0)
    got, exact = (each / each.amax(-1, keepdim=True) for each in (got, exact))
    torch.testing.assert_close(got, exact, rtol=0.07, atol=2**-15)


@pytest.mark.gpu
@needs_hopper
def test_a_nan_in_a_pair_reaches_every_query():
    q, k, v = (operand((1, 512, 2, 128), BY_TENSOR, "cuda") for _ in "qkv")
    k.data.view(torch.uint8)[0, 77, 1, 5] = 0x7F
    got = fp8.attention(q, k, v)
    assert got[:, :, 1].isnan().all() and got[:, :, 0].isfinite().all()


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(("spread", "is_in_range"), [(100, True), (3000, False)])
def test_huge_logits_in_a_pair_are_right_or_nan(spread, is_in_range):
    """Each query matches its own key far better than any other."""
    k, v = (operand((1, 512, 2, 128), BY_TENSOR, "cuda", each) for each in (spread, 1))
    got, exact = fp8.attention(k, k, v).double(), reference(k, k, v)[0]
    assert (torch.isclose(got, exact, rtol=2**-7, atol=1e-6) | (got.isnan() & (not is_in_range))).all()


@pytest.mark.gpu
@needs_hopper
def test_pairs_leave_out_the_keys_with_a_bias():
    q, k, v = (operand((3, 1100, 2, 128), BY_TENSOR, "cuda") for _ in "qkv")
    spans = torch.tensor([[1100, 1100], [600, 1000], [0, 900]], dtype=torch.int32, device="cuda")
    check_internal(q, k, v, bias=torch.randn(3, 1, 1, 1100, device="cuda") * 3, spans=spans, causal=True)
