import concurrent.futures
import gc

import numpy as np
import pytest
import torch
import tvm
from hypothesis import given
from hypothesis import strategies as st
from support import FORMATS, assert_linear, assert_same_floats, python, unscaled

import tvm_fp8 as fp8
from tvm_fp8.runtime import kernels
from tvm_fp8.runtime.linear import plan_linear
from tvm_fp8.runtime.tensors import wrap

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def random(*shape, device):
    """Rows of different sizes, so that a misplaced scale shows."""
    return (torch.randn(shape) * (0.1 + torch.rand(*shape[:-1], 1))).to(device)


@pytest.mark.parametrize(
    ("n", "k", "x_as", "w_as", "bias_dtype", "out_dtype", "accumulate"),
    [
        (384, 512, ("e4m3", "row"), ("e4m3", "row"), None, F32, "float32"),
        (1000, 1104, ("e4m3", "row"), ("e4m3", "row"), BF16, BF16, "float32"),
        (264, 1104, ("e5m2", "tensor"), ("e4m3", "tensor"), F16, F16, "fast"),
        (101, 528, ("e4m3", "tensor"), ("e5m2", "row"), F32, BF16, "float32"),
        (67, 603, ("e4m3", "row"), ("e4m3", "row"), F32, F16, "float32"),
        (200, 1104, F32, ("e4m3", "row"), F32, F32, "float32"),
        (200, 1104, BF16, ("e4m3", "row"), BF16, BF16, "float32"),
        (131, 400, F16, ("e5m2", "tensor"), None, F32, "float32"),
        (5, 19, BF16, ("e4m3", "row"), None, F32, "float32"),
    ],
)
def test_against_float64(n, k, x_as, w_as, bias_dtype, out_dtype, accumulate, device):
    w = fp8.quantize(random(n, k, device=device), *w_as)
    bias = None if bias_dtype is None else torch.randn(n).to(device, bias_dtype)
    for leading in [(), (2,), (16,), (17,), (3, 11), (65,), (129,), (2, 1, 300), (2100,)]:
        x = random(*leading, k, device=device)
        x = fp8.quantize(x, *x_as) if isinstance(x_as, tuple) else x.to(x_as)
        got = fp8.linear(x, w, bias, out_dtype, accumulate)
        assert got.dtype == out_dtype and got.device.type == device
        assert_linear(got, x, w, bias, fast=accumulate == "fast")


@given(m=st.integers(1, 600), seed=st.integers(0, 1000))
def test_small_integers_are_exact_for_any_m(device, m, seed):
    generator = torch.Generator().manual_seed(seed)
    x, w = (torch.randint(-4, 5, (rows, 512), generator=generator) for rows in (m, 384))
    assert torch.equal(fp8.linear(unscaled(x, device), unscaled(w, device)).cpu(), (x @ w.T).float())


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("x_dtype", [F32, F16, BF16])
def test_every_weight_code_is_widened_exactly(name, x_dtype, device):
    codes = torch.zeros(256, 16, dtype=torch.uint8)
    codes[:, 3] = torch.arange(256)
    w = fp8.QuantizedTensor(codes.to(device), torch.ones(256, 1, device=device), name)
    expected = codes[:, 3].view(getattr(torch, name)).float() + 0.0
    for m in (1, 3, 40):
        assert_same_floats(fp8.linear(torch.ones(m, 16, dtype=x_dtype, device=device), w)[-1].cpu(), expected)


def test_float32_activations_keep_all_their_bits(device):
    x = torch.randn(40, 16, device=device)
    assert torch.equal(fp8.linear(x, unscaled(torch.eye(16), device)), x)


@pytest.mark.parametrize(("m", "n", "k"), [(8, 896, 712), (2, 5, 3), (16, 16, 16)])
def test_all_ones(m, n, k, device):
    got = fp8.linear(unscaled(torch.ones(m, k), device), unscaled(torch.ones(n, k), device))
    assert got.shape == (m, n) and (got == k).all()


@pytest.mark.parametrize(("m", "n", "k"), [(0, 32, 64), (16, 0, 64), (16, 32, 0), (40, 32, 0)])
def test_empty_dimensions(m, n, k, device):
    x, w, bias = (
        unscaled(torch.ones(m, k), device),
        unscaled(torch.ones(n, k), device),
        torch.randn(n, device=device),
    )
    assert torch.equal(fp8.linear(x, w), torch.zeros(m, n, device=device))
    assert torch.equal(fp8.linear(x, w, bias), bias.expand(m, n))


def test_a_new_m_builds_nothing_and_writes_only_its_rows(device):
    w, builds = unscaled(torch.ones(5120, 256), device), []
    for m in (1, 133):
        op, _, inputs = plan_linear(unscaled(torch.ones(m, 256), device), w)
        out = torch.full((m + 130, 5120), -1.0, device=device)
        kernels.run(op, [m], inputs | {"out": wrap(out[:m], "out")})
        assert (out[:m] == 256).all() and (out[m:] == -1).all()
        builds.append(kernels.compiled.cache_info().misses)
    assert builds[0] == builds[1]


@pytest.mark.parametrize("m", [1, 64, 2048])
def test_a_long_sum_keeps_its_small_terms(m, device):
    values = torch.ones(max(m, 64), 16384)
    values[:, 0] = 256
    got = fp8.linear(unscaled(values[:m], device), unscaled(values[:64], device))
    assert ((got - 81919).abs() <= (128 if device == "cuda" else 0)).all()


@pytest.mark.parametrize("m", [3, 300])
@pytest.mark.parametrize("out_dtype", [F32, BF16])
def test_nan_stays_in_its_row_and_its_column(m, out_dtype, device):
    x, w = random(m, 512, device=device), random(384, 512, device=device)
    x[1, 7] = w[5, 500] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(F32)
    expected = torch.zeros(m, 384, dtype=torch.bool)
    expected[1] = expected[:, 5] = True
    for activations in (x, fp8.quantize(x)):
        assert torch.equal(
            fp8.linear(activations, fp8.quantize(w), out_dtype=out_dtype).isnan().cpu(), expected
        )


def test_strided_misaligned_and_grad_tracking_tensors(device):
    w = fp8.quantize(random(384, 512, device=device))
    shifted = torch.randn(40 * 512 + 1, device=device)[1:].view(40, 512)
    for x in (shifted, torch.randn(512, 40, device=device).T, shifted.clone().requires_grad_()):
        assert torch.equal(fp8.linear(x, w), fp8.linear(x.detach().clone().contiguous(), w))


def test_numpy_arrays_as_they_come():
    x = np.random.default_rng(0).standard_normal((40, 512), np.float32)
    w = fp8.quantize(x)
    expected = fp8.linear(x, w)
    np.testing.assert_allclose(expected, x.astype(np.float64) @ w.dequantize().T, atol=1e-3)
    read_only_and_odd = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for variant in (
        np.asfortranarray(x),
        x.astype(">f4"),
        read_only_and_odd,
        np.frombuffer(x.tobytes(), "f4"),
    ):
        np.testing.assert_array_equal(fp8.linear(variant.reshape(x.shape), w), expected)
    assert fp8.linear(x, w, out_dtype=np.float16).dtype == np.float16


def test_tvm_tensors(device):
    x = np.random.default_rng(0).integers(-4, 5, (2, 20, 512)).astype(np.float32)
    on_device = tvm.runtime.tensor(x, tvm.device(device))
    w = fp8.quantize(tvm.runtime.tensor(np.full((384, 512), 448, np.float32), tvm.device(device)))
    got = fp8.linear(on_device, w)
    assert isinstance(got, tvm.runtime.Tensor) and got.device.type == device
    np.testing.assert_array_equal(got.numpy(), np.repeat(448 * x.sum(-1, keepdims=True), 384, -1))


def test_threads_may_call_at_once(device):
    w, inputs = (
        fp8.quantize(random(384, 512, device=device)),
        [random(m, 512, device=device) for m in range(1, 40)],
    )
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for x, got in zip(inputs, pool.map(lambda x: fp8.linear(x, w), inputs), strict=True):
            assert_linear(got, x, w)


def test_a_forked_child_does_not_wait_for_its_parents_threads():
    code = """
import multiprocessing, numpy as np, tvm_fp8 as fp8
x = np.ones((40, 64), np.float32)
def product(_): return float(fp8.linear(x, fp8.quantize(x))[0, 0])
product(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(round(pool.map_async(product, [0]).get(60)[0]))
"""
    assert python(code, without=["torch"]).stdout == "64\n"


def test_no_float32_copy_of_the_weights_is_made():
    code = """
import resource, numpy as np, tvm_fp8 as fp8
w = fp8.QuantizedTensor(np.full((16384, 4096), 0x38, np.uint8), np.ones(16384, np.float32))
fp8.linear(np.ones((0, 4096), np.float32), w)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert all((fp8.linear(np.ones((m, 4096), np.float32), w) == 4096).all() for m in (1, 8, 64))
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    assert int(python(code, without=["torch"]).stdout) < 32 * 1024  # KiB; the copy would be 256 MiB


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "k"), [(128, 128), (4, 8192), (1024, 128)], ids=["plain", "split K", "large M"]
)
def test_a_cuda_graph_on_another_stream_replays(m, k):
    x, w = torch.ones(m, k, device="cuda"), torch.ones(128, k, device="cuda")
    graph = torch.cuda.CUDAGraph()
    gc.collect()  # freeing another test's TVM tensors is not allowed during a capture
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):  # which also refuses any copy to the host
        out = fp8.linear(fp8.quantize(x, scaling="tensor"), fp8.quantize(w))
    for value in (2, 2, 1):
        x.fill_(value)
        graph.replay()
        torch.testing.assert_close(out, torch.full_like(out, value * k), rtol=1e-6, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [8, 600])
def test_each_kernel_waits_for_the_one_before_on_torchs_stream(m):
    shift = unscaled(torch.eye(1024).roll(1, 0), "cuda")
    start = torch.randn(m, 1024, device="cuda").to(BF16)
    fp8.linear(start, shift, out_dtype=BF16)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # so that the whole chain is queued before any of it runs
        x = start * 2
        for _ in range(50):
            x = fp8.linear(x, shift, out_dtype=BF16)
        assert torch.equal(x, 2 * start.roll(50, 1))


@pytest.mark.gpu
def test_tensors_on_different_devices_are_named():
    with pytest.raises(ValueError, match="x is on cpu and w is on cuda:0"):
        fp8.linear(torch.ones(2, 44), fp8.quantize(torch.ones(2, 44, device="cuda")))


X = np.ones((2, 4), np.float32)
W = fp8.QuantizedTensor(np.ones((3, 4), np.uint8), np.ones(3, np.float32))


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((X, X), TypeError, r"pass quantize\(w\)"),
        ((X.T, W), ValueError, r"x has the shape \(4, 2\) and w has \(3, 4\)"),
        ((X.astype(np.int32), W), TypeError, "x is int32"),
        ((W.data, W), TypeError, "FP8 with no scale"),
        ((X, fp8.QuantizedTensor(W.data[None], W.scale)), ValueError, r"shape \(N, K\)"),
        ((X, W, X[0]), ValueError, r"bias must have the shape \(3,\)"),
        ((X, W, np.ones(3)), TypeError, "bias is float64"),
        ((X, W, None, "int8"), ValueError, "out_dtype must be"),
        ((X, W, None, "float32", "float16"), ValueError, "accumulate must be"),
    ],
)
def test_bad_input_is_named(args, error, message):
    with pytest.raises(error, match=message):
        fp8.linear(*args)


def test_explain_names_the_kernel_for_this_call():
    (one,), (many,) = (fp8.explain(fp8.linear, np.ones((m, 4), np.float32), W) for m in (1, 100))
    assert one.schedule.startswith("cpu_dots") and many.schedule.startswith("cpu_panels")
    assert fp8.explain(fp8.quantize, X, scaling="tensor")[0].kernel.endswith("by tensor")
