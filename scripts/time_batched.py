"""Times a batched FP8 matmul, from TE and from Relax, beside `linear` on as many rows. It needs a Hopper GPU.

python scripts/time_batched.py [BATCH,M,N,K]
"""

import sys

import torch
import tvm
from tvm import relax, te

import tvm_fp8 as fp8
from tvm_fp8.bench.gpu import check, draw, operand_sets, race

batch, m, n, k = map(int, (sys.argv[1:] or ["16,1024,1024,4096"])[0].split(","))
# As `linear` does, both programs scale each row and each column, and round to bfloat16.
INPUTS = [
    ((batch, m, k), "float8_e4m3fn"),
    ((batch, n, k), "float8_e4m3fn"),
    ((batch, m, 1), "float32"),
    ((batch, 1, n), "float32"),
]


def from_te():
    (a, b, a_scale, b_scale), depth = (te.placeholder(*each) for each in INPUTS), te.reduce_axis((0, k))
    total = te.compute(
        (batch, m, n),
        lambda z, i, j: te.sum(a[z, i, depth].astype("float32") * b[z, j, depth].astype("float32"), depth),
    )
    out = te.compute(
        total.shape, lambda z, i, j: (total[z, i, j] * a_scale[z, i, 0] * b_scale[z, 0, j]).astype("bfloat16")
    )
    return fp8.compile([a, b, a_scale, b_scale, out], "cuda")


def from_relax():
    a, b, a_scale, b_scale = params = [relax.Var("input", relax.TensorType(*each)) for each in INPUTS]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            total = relax.op.matmul(a, relax.op.permute_dims(b, [0, 2, 1]), "float32")
            out = builder.emit_output((total * a_scale * b_scale).astype("bfloat16"))
        builder.emit_func_output(out)
    return fp8.compile(builder.get(), "cuda")


sets = operand_sets(batch * m, n, k)
x, w = ([fp8.quantize(each) for each in draw(batch * rows, k, sets)] for rows in (m, n))
one_w = [fp8.QuantizedTensor(each.data[:n], each.scale[:n]) for each in w]
inputs = [
    [part.view(shape) for part, (shape, _) in zip((a.data, b.data, a.scale, b.scale), INPUTS, strict=True)]
    for a, b in zip(x, w, strict=True)
]
in_te, in_relax = from_te(), from_relax()
main = relax.VirtualMachine(in_relax, tvm.cuda())["main"]


def call_te(index):
    out = torch.empty(batch, m, n, dtype=torch.bfloat16, device="cuda")
    in_te(*inputs[index], out)
    return out


def call_relax(index):
    return main(*inputs[index])


calls = {
    "linear": lambda i: fp8.linear(x[i], one_w[i], out_dtype="bfloat16"),
    "TE": call_te,
    "Relax": call_relax,
}
for result in (call_te(0), torch.from_dlpack(call_relax(0))):
    for got, a, b in zip(result, x[0].dequantize().chunk(batch), w[0].dequantize().chunk(batch), strict=True):
        check(got, a, b)
del result, got  # so that the virtual machine's pool has a buffer for the CUDA graph
times = race(calls, sets)
choices = (
    fp8.explain(fp8.linear, x[0], one_w[0], out_dtype="bfloat16"),
    fp8.explain(in_te),
    fp8.explain(in_relax),
)
print(tvm.cuda().device_name)
for (name, time), (choice,) in zip(times.items(), choices, strict=True):
    speed, ratio = 2e-6 * batch * m * n * k / time, times["linear"] / time
    print(f"{name}: {speed:.0f} TFLOP/s, {ratio:.3f} of linear, by {choice.schedule}")
