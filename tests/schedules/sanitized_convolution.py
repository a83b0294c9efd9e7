"""Convolutions for compute-sanitizer, on TVM's tensors: torch's allocator hides an overrun."""

import sys

sys.modules["torch"] = None

import numpy as np  # noqa: E402
import tvm  # noqa: E402

import tvm_fp8 as fp8  # noqa: E402
from tvm_fp8.numerics.formats import E4M3  # noqa: E402
from tvm_fp8.numerics.scaling import Encoding  # noqa: E402
from tvm_fp8.ops import Convolution, Linear  # noqa: E402
from tvm_fp8.runtime.kernels import compiled  # noqa: E402
from tvm_fp8.runtime.tensors import Device  # noqa: E402
from tvm_fp8.schedules.core.formula import Draft  # noqa: E402
from tvm_fp8.schedules.core.operator import Operand  # noqa: E402
from tvm_fp8.schedules.core.windows import Slide  # noqa: E402

random, ROW, N = np.random.default_rng(0), Encoding(E4M3, "row"), 144


def held(values, held_as):
    if isinstance(held_as, str):
        return [tvm.runtime.tensor(values.astype(held_as), tvm.cuda())]
    quantized = fp8.quantize(tvm.runtime.tensor(values, tvm.cuda()))
    return [quantized.data, quantized.scale]


def signs(*shape):
    """With a largest value in each row that makes its scale a power of two."""
    values = random.integers(-1, 2, shape).astype(np.float32)
    values[..., 0] = 1.75
    return values


# By wgmma, with FP8 and with widened filters, and then by mma.
for x_as, w_as, channels, stores_fp8 in (
    (ROW, ROW, 160, False),
    ("bfloat16", "bfloat16", 72, True),
    ("bfloat16", ROW, 128, False),
    (ROW, ROW, 32, False),
    ("bfloat16", "bfloat16", 3, False),
):
    x, w = signs(3, 21, 10, channels), signs(N, 9 * channels)
    layer, window = Linear(N, 0, x_as, w_as, None, "float32"), (Slide(3, 2, 1, 1, 1), Slide(3, 1, 1, 2, 1))
    op, draft = Convolution.of(layer, window, Operand(x.shape, "")), Draft()
    if stores_fp8:
        draft.do("astype", draft.do("product"), dtype=E4M3.name)
        op = op.with_epilogue(draft.formula(), None)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (1, 1), (2, 1), (0, 0)]), (3, 3), (1, 2)
    )
    expected = np.moveaxis(windows[:, ::2], 3, -1).reshape(-1, 9 * channels) @ w.T
    out = tvm.runtime.empty(expected.shape, op.out_dtype, tvm.cuda())
    compiled(op, Device("cuda"))(*held(x, x_as), *held(w, w_as), out)
    np.testing.assert_array_equal(
        out.numpy().astype(np.float32), expected.astype(op.out_dtype).astype(np.float32)
    )
print("all exact")
