"""One mode of attention, for compute-sanitizer, on TVM's tensors: torch's allocator hides an overrun."""

import sys

sys.modules["torch"] = None

import numpy as np  # noqa: E402
import tvm  # noqa: E402

import tvm_fp8 as fp8  # noqa: E402
from tvm_fp8.numerics.scaling import Encoding  # noqa: E402
from tvm_fp8.runtime.paged_cache import Batch, PagedCache  # noqa: E402

mode, random = sys.argv[1], np.random.default_rng(0)


def on_gpu(values, dtype="float16"):
    return tvm.runtime.tensor(np.asarray(values).astype(dtype), tvm.cuda())


def operand(values):
    return fp8.quantize(on_gpu(values)) if mode == "e4m3" else on_gpu(values)


# Every row of v is the same, and so is the output. Keys of zero make each weight exact.
row = random.choice([-1.75, 0.875, 1.75], 128)
if mode == "pages":
    k, v = on_gpu(np.zeros((303, 2, 128))), on_gpu(np.tile(row, (303, 2, 1)))
    cache, table = (
        PagedCache(k, 38, 16, Encoding(fp8.get_format("e4m3"), "row"), True),
        random.permutation(38),
    )
    places = on_gpu([300, 303], "int32"), on_gpu([300, 3], "int32"), on_gpu(table.reshape(2, 19), "int32")
    cache.append(k, v, Batch(*places))
    outputs = [cache.attend(on_gpu(random.random((3, 8, 128))), Batch(on_gpu([2, 3], "int32"), *places[1:]))]
    outputs = [each.numpy() for each in outputs]
else:
    k, v = operand(np.zeros((3, 700, 2, 128))), operand(np.tile(row, (3, 700, 2, 1)))
    lengths = on_gpu([700, 333, 9999], "int32")  # the last is past the keys
    queries = [operand(random.random((3, count, 4, 128))) for count in (1, 150)]
    outputs = [fp8.attention(q, k, v, True, lengths=lengths).numpy()[:2] for q in queries]
for output in outputs:
    np.testing.assert_array_equal(output.astype("float16"), np.broadcast_to(row, output.shape))
print("all exact")
