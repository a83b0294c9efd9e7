"""An expert layer's kernels, for compute-sanitizer, on TVM's tensors: torch's allocator hides an overrun."""

import sys

sys.modules["torch"] = None

import numpy as np  # noqa: E402
import tvm  # noqa: E402

import tvm_fp8 as fp8  # noqa: E402
from tvm_fp8.ops import CombineRows, Route, TakeRows, TopK  # noqa: E402
from tvm_fp8.runtime.kernels import compiled  # noqa: E402
from tvm_fp8.runtime.tensors import Device  # noqa: E402

mode, random = sys.argv[1], np.random.default_rng(0)
GROUPS, TOP, N, K = 5, 2, 192, 392 if mode == "mma" else 400


def on_gpu(values, dtype="float32"):
    return tvm.runtime.tensor(np.asarray(values).astype(dtype), tvm.cuda())


def signs(*shape):
    """With a largest value in each block that makes its scale a power of two."""
    values = random.integers(-1, 2, (*shape, K)).astype(np.float32)
    values[..., ::128] = 1.75
    return values


def call(op, sizes, *inputs):
    outputs = [
        tvm.runtime.empty(*each, tvm.cuda()) for each in list(op.operands(*sizes).values())[len(inputs) :]
    ]
    compiled(op, Device("cuda"))(*inputs, *outputs)
    return outputs


w = signs(GROUPS, N)
quantized = fp8.quantize(on_gpu(w), scaling=(128, 128) if mode == "block" else "row")
for tokens in (3, 45, 100, 600):
    values, scores, rows = (
        signs(tokens),
        random.permuted(np.tile(np.arange(GROUPS), (tokens, 1)), axis=1),
        TOP * tokens,
    )
    shares, picks = call(TopK(GROUPS, TOP), [tokens], on_gpu(scores))
    ends, sources, places = call(Route(GROUPS, TOP, "int64"), [rows], picks._create_view([rows]))
    (taken,) = call(TakeRows(((K, "float32"),)), [rows, tokens], on_gpu(values), sources)
    x = fp8.quantize(taken, scaling=(1, 128) if mode == "block" else "row")
    y = fp8.grouped_linear(x, quantized, ends)
    (got,) = call(CombineRows(N, TOP, "float32", "float32"), [tokens, rows], y, shares, places)
    np.testing.assert_array_equal(
        got.numpy(), np.einsum("tp,tpnk,tk->tn", shares.numpy(), w[picks.numpy()], values)
    )
    for bad in ([9, 2, -7, 2**31 - 1, 0], [0, 0, 0, 0, 1]):
        fp8.grouped_linear(x, quantized, on_gpu(bad, "int32")).numpy()
print("all exact")
