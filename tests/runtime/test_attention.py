"""`attention` as a user calls it: cases that break other kernels, each kind of tensor, and bad input."""

import functools

import numpy as np
import pytest
import torch
import tvm
from attention_reference import assert_attention, check, operand
from references import E2M5, NF4
from support import unscaled

import tvm_fp8 as fp8
from tvm_fp8.runtime import kernels

WIDTH = 64


def column(values, device):
    """One head, with these values in its first column."""
    tensor = torch.zeros(1, len(values), 1, WIDTH, device=device)
    tensor[0, :, 0, 0] = torch.as_tensor(values)
    return tensor


def codes(values, scale, device):
    data = unscaled(column(values, device)[0, :, 0], device).data[None, :, None]
    return fp8.QuantizedTensor(data, torch.full((len(values), 1), scale, device=device))


# On a GPU, one query runs on mma and 64 on wgmma.
each_kernel = pytest.mark.parametrize("queries", [1, 64])


@each_kernel
def test_many_small_weights_are_not_lost_beside_a_large_one(queries, device):
    q, k, v = (codes(each, 1.0, device) for each in ([1] * queries, [0] + [-8] * 4096, [0] + [1] * 4096))
    assert fp8.attention(q, k, v, scale=1)[0, :, 0, 0].tolist() == pytest.approx([0.579] * queries, abs=2e-3)


@each_kernel
def test_a_softcap_follows_the_scale_of_k(queries, device):
    q, k, v = codes([1] * queries, 1.0, device), codes([0, 8], 0.25, device), codes([0, 4], 0.5, device)
    got = fp8.attention(q, k, v, scale=1, softcap=2)
    assert got[0, :, 0, 0].tolist() == pytest.approx([1.642] * queries, abs=1e-3)


@each_kernel
def test_a_query_with_no_keys_gives_zero(queries, device):
    q, k = codes([1] * queries, 1.0, device), codes([torch.nan] * 5, 1.0, device)
    none = fp8.QuantizedTensor(k.data[:, :0], k.scale[:0])
    assert not fp8.attention(q, k, k, lengths=torch.zeros(1, dtype=torch.int32, device=device)).any()
    assert not fp8.attention(q, none, none).any()


@each_kernel
def test_a_nan_that_a_query_sees_reaches_its_output(queries, device):
    q, good, bad = (codes(each, 1.0, device) for each in ([1] * queries, [1] * 40, [1] * 39 + [torch.nan]))
    for k, v in ((bad, good), (good, bad)):
        assert fp8.attention(q, k, v, scale=1)[..., 0].isnan().all()


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize("held_as", ["bfloat16", ("e4m3", "row")], ids=str)
def test_one_key_is_found_among_131072(queries, held_as):
    """It has about half of the weight, and the others' values have a mean, so both halves must be right."""
    q = torch.randn(1, 1, 2, 128, device="cuda").sign().repeat(1, queries, 1, 1)
    for place in (3, 70_001, 131_071):
        k, v = (
            torch.randn(1, 131_072, 2, 128, device="cuda"),
            1 + torch.randn(1, 131_072, 2, 128, device="cuda"),
        )
        k[0, place], v[0, place] = 1.09 * q[0, 0], -3
        got = check(
            *(x.bfloat16() if held_as == "bfloat16" else fp8.quantize(x, *held_as) for x in (q, k, v))
        )
        assert ((got + 1).abs() < 0.5).all()


@pytest.mark.gpu
@each_kernel
def test_on_a_gpu_a_length_past_the_keys_gives_nan_to_its_sequence_alone(queries):
    q, k, v = (operand((4, tokens, 1, WIDTH), ("e4m3", "row"), "cuda") for tokens in (queries, 70, 70))
    got = fp8.attention(q, k, v, lengths=torch.tensor([71, 70, -1, 2**32 + 5], device="cuda"))
    assert got[[0, 2, 3]].isnan().all() and torch.equal(got[1], fp8.attention(q, k, v)[1])


@pytest.mark.parametrize("fmt", [E2M5, NF4], ids=lambda fmt: fmt.name)
def test_a_users_own_format_serves_as_k_and_v(fmt, device):
    k, v = (operand((2, 90, 2, 40), (fmt, scaling), device) for scaling in ("row", "tensor"))
    for queries in (1, 50):
        check(operand((2, queries, 4, 40), "float16", device), k, v, causal=True)


def test_it_agrees_with_torch_and_takes_numpy_and_tvm_tensors(device):
    q, k, v = (operand((2, 50, heads, WIDTH), "float32", device) for heads in (4, 2, 2))
    heads_first = [each.transpose(1, 2).double() for each in (q, k, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    got = fp8.attention(q, k.transpose(1, 2).contiguous().transpose(1, 2), v, causal=True)
    torch.testing.assert_close(got, expected.transpose(1, 2).float(), atol=1e-5, rtol=1e-5)
    arrays = [each.cpu().numpy() for each in (q, k, v)]
    of_tvm = fp8.attention(*(tvm.runtime.tensor(each, tvm.device(device)) for each in arrays), causal=True)
    np.testing.assert_array_equal(of_tvm.numpy(), got.cpu())
    np.testing.assert_allclose(fp8.attention(*arrays, causal=True), got.cpu(), atol=1e-5)


def test_new_sizes_compile_nothing(device):
    def run(batch, queries, keys):
        return check(*(operand((batch, n, 1, WIDTH), ("e4m3", "row"), device) for n in (queries, keys, keys)))

    run(1, 1, 1)
    before = kernels.compiled.cache_info().misses
    assert [run(*sizes).shape[:2] for sizes in ((3, 200, 77), (2, 2, 900))] == [(3, 200), (2, 2)]
    assert kernels.compiled.cache_info().misses == before


@pytest.mark.gpu
@each_kernel
def test_a_cuda_graph_follows_lengths_that_change_on_the_device(queries):
    q, k, v = (operand((2, tokens, 1, WIDTH), ("e4m3", "row"), "cuda") for tokens in (queries, 900, 900))
    lengths, graph = torch.tensor([900, 900], device="cuda"), torch.cuda.CUDAGraph()
    fp8.attention(q, k, v, lengths=lengths)
    with torch.cuda.graph(graph):
        lengths -= 299
        got = fp8.attention(q, k, v, lengths=lengths)
    for _ in range(3):
        graph.replay()
        assert_attention(got, q, k, v, in_fp8=queries > 1, lengths=lengths)


def test_the_tuner_tries_its_configs(target, device, tmp_path):
    q, k, v = (operand((1, 40, 2, WIDTH), "float16", device) for _ in range(3))
    call = functools.partial(fp8.attention, q, k, v, lengths=torch.tensor([40], device=device))
    (result,) = fp8.tune(call, target, tmp_path, max_trials=2, progress=False)
    assert result.rows == (40, 40) and len(result.trials) == 2 and not result.errors
    assert_attention(call(records=tmp_path), q, k, v)


Q, K = torch.ones(2, 3, 4, 8), torch.ones(2, 5, 2, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": Q[0]}, r"q must have the shape \(batch, tokens, heads, width\)"),
        ({"q": Q[:, :, :3]}, "q has 3 heads, which is no multiple of the 2"),
        ({"k": K[..., :4]}, "k has the shape .* a width of 8"),
        ({"k": K[:1]}, "k has the shape .* a batch of 2"),
        ({"v": K[:, :4]}, "v has the shape"),
        ({"v": K.half()}, "v is float16, but q is float32"),
        ({"q": Q.double()}, "q is float64"),
        ({"k": K.to(torch.float8_e4m3fn)}, "k is FP8 with no scale"),
        ({"v": K.to("meta")}, "v is on the device 'meta'"),
        ({"k": lambda: fp8.quantize(K)}, "not k alone"),
        (
            dict.fromkeys("kv", lambda: fp8.quantize(K, scaling=(1, 4))),
            "k must be quantized by 'row' or by 'tensor'",
        ),
        (dict.fromkeys("qkv", torch.ones(1, 1, 1, 513)), "width from 1 to 512"),
        ({"window": 0}, "window must be from 1"),
        ({"window": 2.5}, "window must be an integer"),
        ({"causal": "no"}, "causal must be True or False"),
        ({"scale": float("nan")}, "scale must be finite"),
        ({"softcap": -1}, "softcap must be positive"),
        ({"sinks": torch.ones(2)}, r"sinks must have the shape \(4,\)"),
        ({"lengths": torch.ones(2)}, "lengths is float32"),
        ({"lengths": torch.tensor([5, 6])}, "lengths holds 6, but k has 5 tokens"),
        ({"out_dtype": "int8"}, "out_dtype must be one of"),
    ],
)
def test_bad_input_is_named(changes, message):
    arguments = {"q": Q, "k": K, "v": K} | {
        name: each() if callable(each) else each for name, each in changes.items()
    }
    with pytest.raises((ValueError, TypeError), match=message):
        fp8.attention(**arguments)


@pytest.mark.gpu
def test_an_operand_on_another_device_is_named():
    with pytest.raises(ValueError, match="lengths"):
        fp8.attention(Q.cuda(), K.cuda(), K.cuda(), lengths=torch.tensor([5, 5]))
