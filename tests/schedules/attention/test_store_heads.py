"""Quantizing a run of heads, on each device and in a Relax graph."""

import pytest
import torch
import tvm
from attention_reference import assert_attention, operand
from support import encoding, relax_module, torch_quantize, variable
from transformers.models.llama.modeling_llama import rotate_half
from tvm import relax, tirx

import tvm_fp8 as fp8
from tvm_fp8.ops import AppendHeads, Attention, StoreHeads
from tvm_fp8.relax import operators
from tvm_fp8.runtime.kernels import run
from tvm_fp8.runtime.paged_cache import Batch, PagedCache, store_heads
from tvm_fp8.runtime.tensors import wrap
from tvm_fp8.schedules.attention.problem import View

ROW = encoding()
HEADS = (0, 3), (3, 2), (5, 2)  # the first and the count, of q, k and v


@pytest.mark.parametrize("width", [128, 24])
def test_a_view_is_quantized_as_torch_would_its_heads(width, device):
    x = wrap(operand((37, 7, width), "bfloat16", device), "x")
    op = StoreHeads(3, width, "bfloat16", ROW, view=View(2, 7))
    outputs = {name: x.new(*each) for name, each in op.operands(37).items() if name != "x"}
    run(op, [37], {"x": x} | outputs)
    data, scale = torch_quantize(x.value[:, 2:5].contiguous())
    assert torch.equal(outputs["data"].value.cpu().view(torch.uint8), data.view(torch.uint8))
    assert torch.equal(outputs["data_scale"].value.cpu(), scale)


def test_a_graph_quantizes_a_merged_projection_for_attention(target, device):
    def body(x):
        emit, arguments = relax.BlockBuilder.current().emit, []
        for first, heads in ((0, 4), (4, 2), (6, 2)):
            op = StoreHeads(
                heads, 64, "float32", ROW, rotates=first < 6, view=View(first, 8), shares_scale=first > 0
            )
            pair = emit(operators.call("tvm_fp8.store_heads", [x], **op.attributes))
            arguments += [emit(pair[0]), emit(pair[1])]
        attend = Attention(4, 2, 64, ROW, ROW, ROW, "float32", 0.125, causal=True)
        return emit(operators.call("tvm_fp8.attention", arguments, **attend.attributes))[0]

    module = relax_module(
        [variable("x", (tirx.Var("batch", "int64"), tirx.Var("tokens", "int64"), 8, 64))], body
    )
    main = relax.VirtualMachine(fp8.compile(module, target), tvm.device(device))["main"]
    for batch, tokens in ((1, 3), (2, 150)):
        x = operand((batch, tokens, 8, 64), "float32", device)
        parts = [
            store_heads(each.contiguous(), ROW, nth < 2, nth > 0)
            for nth, each in enumerate(x.split([4, 2, 2], 2))
        ]
        got = main(tvm.runtime.tensor(x.cpu().numpy(), tvm.device(device)))
        assert torch.equal(torch.from_numpy(got.numpy()), fp8.attention(*parts, True).cpu())


@pytest.mark.parametrize(
    ("shape", "message"), [((5, 6, 64), "cannot have 3 of 6 heads from head 4"), ((8, 64), "heads, width")]
)
def test_a_graph_refuses_heads_that_x_lacks(shape, message):
    attributes = StoreHeads(3, 64, "float32", ROW, view=View(4, 8)).attributes
    with pytest.raises(ValueError, match=message):
        relax_module(
            [variable("x", shape)], lambda x: operators.call("tvm_fp8.store_heads", [x], **attributes)
        )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "dtype", "held_as"),
    [
        (128, "bfloat16", ROW),
        (512, "float32", encoding("e5m2")),
        (96, "float16", encoding("e2m1fn")),
        (192, "float16", "bfloat16"),
        (300, "float32", ROW),
        (7, "bfloat16", ROW),
    ],
    ids=str,
)
def test_a_gpu_stores_what_a_cpu_does(width, dtype, held_as):
    torch.manual_seed(width)
    x = operand((37, 3, width), dtype, "cpu")
    x[0, 0], x[1, 1] = 0, x[1, 1] * 2.0**-20

    def stored(x):
        whole, cache = store_heads(x, held_as, rotates=True), PagedCache(x, 3, 16, held_as, rotates=True)
        for pool in cache.pools.values():
            pool.value.view(torch.uint8).zero_()
        places = [37], [40], [[2, 0, 1]]
        cache.append(
            x, x, Batch(*(torch.tensor(each, dtype=torch.int32, device=x.device) for each in places))
        )
        parts = [whole] if isinstance(held_as, str) else [whole.data, whole.scale]
        return [
            each.cpu().view(torch.uint8) for each in (*parts, *(pool.value for pool in cache.pools.values()))
        ]

    assert all(map(torch.equal, stored(x.cuda()), stored(x)))


def test_heads_of_a_common_size_share_a_scale(device):
    largest = torch.tensor([2**-5, 1.0, 112.0, 0.0, 0.031, 112.5, 1e30, torch.nan])
    x = torch.rand(8, 1, 64) * largest[:, None, None]
    x[:, 0, 5] = -largest
    got, (data, scale) = store_heads(x.to(device), ROW, False, shares_scale=True), torch_quantize(x)
    data[:3], scale[:3] = (x[:3] * 4).to(data.dtype), 0.25
    torch.testing.assert_close(got.scale.cpu(), scale, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(got.data.cpu().float(), data.float(), rtol=0, atol=0, equal_nan=True)
    with pytest.raises(ValueError, match="only heads in e4m3"):
        store_heads(x, encoding("e5m2"), False, shares_scale=True)


def test_a_cache_can_quantize_its_queries(device):
    q, k, v = (operand((20, 2, 64), "float32", device) for _ in "qkv")
    cache = PagedCache(k, 2, 16, ROW, rotates=True, shares_scale=True)
    batch = Batch(*(torch.tensor(each, dtype=torch.int32, device=device) for each in ([20], [20], [[1, 0]])))
    cache.append(k, v, batch)
    stored = [store_heads(x[None], ROW, nth < 2, nth > 0) for nth, x in enumerate((q, k, v))]
    assert_attention(cache.attend(q, batch, q_held_as=ROW)[None], *stored, causal=True)


@pytest.mark.parametrize(("width", "rotated"), [(128, 128), (32, 32), (256, 256), (96, 96), (64, 48)])
def test_appending_turns_q_and_k_as_transformers_does(width, rotated, device):
    x, slots = operand((21, 7, width), "bfloat16", device), torch.randperm(32, device=device)[:21].int()
    cos, sin = (operand((21, rotated), "float32", device) for _ in range(2))
    parts = [StoreHeads(*each[1:], width, "bfloat16", "float32", view=View(each[0], 7)) for each in HEADS]
    op = AppendHeads(*parts, 16, rotated, "float32")
    given = dict.fromkeys("qkv", x) | {"slots": slots, "cos": cos, "sin": sin}
    tensors = {
        name: given[name] if name in given else torch.zeros(each.shape, device=device)
        for name, each in op.operands(21, 21, 2).items()
    }
    run(op, [21, 21, 2], {name: wrap(each, name) for name, each in tensors.items()})
    turned, plain = x.float()[..., :rotated], x.float()
    turned = torch.cat([turned * cos[:, None] + rotate_half(turned) * sin[:, None], plain[..., rotated:]], 2)
    k, v = (tensors[f"{name}_pages"].transpose(1, 2).flatten(0, 1)[slots] for name in "kv")
    torch.testing.assert_close(torch.cat([tensors["data"], k], 1), turned[:, :5])
    assert torch.equal(v, plain[:, 5:])
