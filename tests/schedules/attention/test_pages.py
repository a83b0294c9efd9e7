"""Appending to pages, and attending to them with packed queries."""

import random

import pytest
import scipy.linalg
import torch
from attention_reference import assert_attention, operand
from support import encoding, torch_quantize

import tvm_fp8 as fp8
from tvm_fp8.runtime.paged_cache import Batch, PagedCache, store_heads


def batch_of(counts, lengths, table, device):
    ends = torch.tensor(counts).cumsum(0)
    return Batch(
        *(torch.as_tensor(each, dtype=torch.int32, device=device) for each in (ends, lengths, table))
    )


def filled(cache, byte):
    for pool in cache.pools.values():
        pool.value.view(torch.uint8).fill_(byte)
    return cache


CACHES = [
    (encoding(), "bfloat16", 128, 16, {}),
    ("float16", "float16", 64, 32, {"window": 40, "softcap": 20.0}),
    (encoding("e5m2"), "float32", 80, 48, {"scale": 0.2}),
    (encoding("e2m1fn"), "float16", 256, 16, {}),
]


@pytest.mark.parametrize(("held_as", "dtype", "width", "page_tokens", "options"), CACHES, ids=str)
def test_sequences_that_grow_unevenly(held_as, dtype, width, page_tokens, options, device):
    draw, count, columns = random.Random(0), 37, 480 // page_tokens
    k, v = (operand((count, 480, 2, width), dtype, device) for _ in range(2))
    table, lengths = torch.randperm(count * columns).view(count, columns), [0] * count
    cache = filled(PagedCache(k, count * columns, page_tokens, held_as), 0xFF)
    for most in (400, 1, 5, 1):
        counts = [draw.choice([0, 1, draw.randint(1, most)]) for _ in range(count)]
        spans = [slice(length, length + more) for length, more in zip(lengths, counts, strict=True)]
        lengths, q = [span.stop for span in spans], operand((sum(counts), 6, width), dtype, device)
        batch = batch_of(counts, lengths, table, device)
        cache.append(
            *(torch.cat([each[nth, span] for nth, span in enumerate(spans)]) for each in (k, v)), batch
        )
        outputs = cache.attend(q, batch, **options).split(counts)
        for nth, (got, own) in enumerate(zip(outputs, q.split(counts), strict=True)):
            stored = [each[nth : nth + 1, : lengths[nth]] for each in (k, v)]
            if len(own):
                stored = (
                    stored if isinstance(held_as, str) else [fp8.quantize(x, held_as.format) for x in stored]
                )
                assert_attention(got[None], own[None], *stored, causal=True, **options)


@pytest.mark.gpu
def test_many_long_sequences_with_one_query_each():
    """So many tiles are not split, and a warp then looks up more pages than it has lanes."""
    held_as, lengths = CACHES[0][0], [4800 - 67 * nth for nth in range(70)]
    k, v = (operand((sum(lengths), 2, 128), "bfloat16", "cuda") for _ in "kv")
    table, q = torch.randperm(70 * 300).view(70, 300), operand((70, 6, 128), "bfloat16", "cuda")
    cache = filled(PagedCache(k, 70 * 300, 16, held_as), 0xFF)
    cache.append(k, v, batch_of(lengths, lengths, table, "cuda"))
    outputs = cache.attend(q, batch := batch_of([1] * 70, lengths, table, "cuda"))
    assert torch.equal(outputs, cache.attend(q, batch))
    for got, own, *stored in zip(outputs, q, k.split(lengths), v.split(lengths), strict=True):
        assert_attention(got[None, None], own[None, None], *(fp8.quantize(each[None]) for each in stored))


def test_the_other_slots_of_a_page_may_hold_nan(device):
    k, v = (
        torch.ones(3, 1, 64, device=device),
        torch.arange(1.0, 4, device=device).view(3, 1, 1).repeat(1, 1, 64),
    )
    cache = filled(PagedCache(k, 1, 16, encoding()), 0x7F)
    cache.append(k, v, batch_of([3], [3], [[0]], device))
    torch.testing.assert_close(cache.attend(k[:1], batch_of([1], [3], [[0]], device)), v[1:2])


def test_only_the_real_sequences_slots_change(device):
    """Beside one real token: a sequence with none, and two whose page is outside the pool."""
    k = torch.ones(3, 1, 64, device=device)
    cache = filled(PagedCache(k, 4, 16, encoding()), 0xAB)
    cache.append(k, k, batch_of([1, 0, 1, 1], [19, 5, 1, 1], [[1, 2], [0, 0], [-1, 0], [4, 0]], device))
    for pool in cache.pools.values():
        changed = (pool.value.view(torch.uint8).view(4, 16, -1) != 0xAB).any(-1)
        assert changed.nonzero().tolist() == [[2, 2]]


@pytest.mark.parametrize("later", [100.0, 10000.0])
def test_a_request_does_not_depend_on_the_one_before(later, device):
    k = torch.ones(1, 1, 64, device=device)
    cache = PagedCache(k, 1, 16, encoding())
    for value in (0.01, later):
        cache.append(k, k * value, batch := batch_of([1], [1], [[0]], device))
        torch.testing.assert_close(cache.attend(k, batch), k * value, rtol=0.0625, atol=0)


@pytest.mark.parametrize(("width", "block"), [(128, 128), (80, 16)])
def test_heads_are_rotated_as_scipy_and_quantized_as_torch_would(width, block, device):
    x = operand((2, 5, 3, width), "bfloat16", device)
    turn = torch.tensor(scipy.linalg.hadamard(block) * block**-0.5, device=device)
    rotated = store_heads(x, "float32", rotates=True)
    torch.testing.assert_close(rotated, (x.double().view(-1, block) @ turn).view(x.shape).float())
    got, (data, scale) = store_heads(x, encoding(), rotates=True), torch_quantize(rotated)
    assert torch.equal(got.data.cpu().view(torch.uint8), data.view(torch.uint8))
    assert torch.equal(got.scale.cpu(), scale)


def test_rotating_a_cache_changes_no_score(device):
    q, k, v = (operand((40, 2, 64), "float32", device) for _ in range(3))
    cache, batch = PagedCache(k, 3, 16, "float32", rotates=True), batch_of([40], [40], [[2, 0, 1]], device)
    cache.append(k, v, batch)
    assert_attention(cache.attend(q, batch)[None], q[None], k[None], v[None], causal=True)
