"""One mode of `linear`, for compute-sanitizer, on TVM's tensors: torch's allocator hides an overrun."""

import dataclasses
import sys

sys.modules["torch"] = None

import numpy as np  # noqa: E402
import tvm  # noqa: E402

import tvm_fp8 as fp8  # noqa: E402
from tvm_fp8.ops import Linear, Quantize  # noqa: E402
from tvm_fp8.runtime.kernels import compiled  # noqa: E402
from tvm_fp8.runtime.layers import compiled_lone_row  # noqa: E402
from tvm_fp8.runtime.tensors import Device  # noqa: E402
from tvm_fp8.schedules.core.formula import Draft, Step  # noqa: E402

mode, random = sys.argv[1], np.random.default_rng(0)
N, K = 1096, 5280 if mode == "packed" else 5264  # ragged both ways, and long enough for a cluster to split


def on_gpu(values, dtype="float32"):
    return tvm.runtime.tensor(values.astype(np.float32).astype(dtype), tvm.cuda())


def signs(rows):
    """With a largest value in each block that makes its scale a power of two."""
    values = random.integers(-1, 2, (rows, K)).astype(np.float32)
    values[:, ::32] = 1.75
    return values


w, bias = signs(N), random.integers(-3, 4, N)
quantized = fp8.quantize(
    on_gpu(w), scaling=(128, 128) if mode == "block" else "mx" if mode == "mx" else "row"
)
if mode == "packed":
    table = fp8.Format("quarters", values=np.arange(-8, 8) / 4)
    quantized = fp8.quantize(on_gpu(w), table, "mx", packed=True)
for m in (5, 20, 33, 200, 300 if mode == "float32" else 2100):
    values, residual = signs(m), random.integers(-3, 4, (m, N))
    if mode in ("bfloat16", "float32"):
        x = on_gpu(values, mode)
    elif mode in ("mx", "packed"):
        x = fp8.quantize(on_gpu(values), scaling="mx") if mode == "mx" else on_gpu(values, "bfloat16")
    else:
        x = fp8.quantize(on_gpu(values), scaling=(1, 128) if mode == "block" else "row")
    accumulate = "fast" if mode == "fast" else "float32"
    got = fp8.linear(x, quantized, on_gpu(bias), accumulate=accumulate, residual=on_gpu(residual))
    np.testing.assert_array_equal(got.numpy(), values @ w.T + bias + residual)
if mode == "row":  # the kernel that quantizes a lone row, and those with a gate
    device, held_as, half = Device("cuda"), quantized._encoding, N // 2 - 4
    op, out = Linear(N, K, held_as, held_as, None, "float32"), on_gpu(np.zeros((1, N)))
    lone_row = compiled_lone_row(
        Quantize(K, "float32", held_as), (op, dataclasses.replace(op, n=72)), 2, device
    )
    other, its_out = fp8.quantize(on_gpu(-w[:72])), on_gpu(np.zeros((1, 72)))
    lone_row(on_gpu(values[:1]), quantized.data, quantized.scale, out, other.data, other.scale, its_out)
    np.testing.assert_array_equal(out.numpy(), values[:1] @ w.T)
    np.testing.assert_array_equal(its_out.numpy(), -out.numpy()[:, :72])
    draft, quantized = Draft(), fp8.quantize(on_gpu(w[: 2 * half]))
    draft.do("subtract", draft.do("product"), draft.put(Step("product", start=half)))
    gated = compiled(dataclasses.replace(op, n=2 * half, epilogue=draft.formula()), device)
    for m in (5, 2100):
        x, out = fp8.quantize(on_gpu(values[:m])), on_gpu(np.zeros((m, half)))
        gated(x.data, x.scale, quantized.data, quantized.scale, out)
        np.testing.assert_array_equal(out.numpy(), values[:m] @ (w[:half] - w[half : 2 * half]).T)
print("all exact")
