"""One path, for compute-sanitizer. It uses TVM's tensors, since torch's allocator hides an overrun."""

import sys
from pathlib import Path

sys.modules["torch"] = None
sys.path.append(str(Path(__file__).parents[1]))

import numpy as np  # noqa: E402
import tvm  # noqa: E402
from by_hand import tensorized  # noqa: E402
from tvm import te  # noqa: E402

import tvm_fp8 as fp8  # noqa: E402

E4M3, cast, random = "float8_e4m3fn", sys.argv[1], np.random.default_rng(0)


def on_gpu(values, dtype):
    return tvm.runtime.tensor(np.asarray(values, np.float32).astype(dtype), tvm.cuda())


def check(program, x, w, expected, **options):
    out = tvm.runtime.empty(expected.shape, "float32", tvm.cuda())
    fp8.compile(program, "cuda", **options)(on_gpu(x, E4M3), on_gpu(w, E4M3), out)
    np.testing.assert_array_equal(out.numpy(), expected)


def quantized(values):
    scales = np.ones((len(values), -(-values.shape[1] // 128)))
    return fp8.QuantizedTensor(on_gpu(values, E4M3), on_gpu(scales, "float32"), "e4m3", (1, 128))


w = random.integers(-3, 4, (1290, 328))
for m in (5,) if cast == "direct" else (5, 1100):
    x = random.integers(-3, 4, (m, 328))
    np.testing.assert_array_equal(fp8.linear(quantized(x), quantized(w), cast=cast).numpy(), x @ w.T)

x, w = random.integers(-3, 4, (2, 37, 333)), random.integers(-3, 4, (2, 333, 48))
a, b, k = te.placeholder(x.shape, E4M3), te.placeholder(w.shape, E4M3), te.reduce_axis((0, 333))
c = te.compute(
    (2, 37, 48), lambda n, i, j: te.sum(a[n, i, k].astype("float32") * b[n, k, j].astype("float32"), k)
)
check([a, b, c], x, w, x @ w, cast=cast)

x, w = (random.integers(-3, 4, (rows, 256)) for rows in (128, 192))
check(tensorized(cast, "e4m3", "e4m3", "cuda"), x, w, x @ w.T)
print("all exact")
