"""Users' records are found by keys and configs, so these may never change."""

import pytest
from references import E2M5, NF4
from support import HOPPER, encoding
from tvm import te, tirx, topi

import tvm_fp8 as fp8
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import Attention, Convolution, GroupedLinear, Linear, Quantize
from tvm_fp8.schedules.core.formula import Draft, Source, Step
from tvm_fp8.schedules.core.old_keys import migrated
from tvm_fp8.schedules.core.operator import Operand
from tvm_fp8.schedules.core.windows import Slide
from tvm_fp8.schedules.rules.matmul import recognised


def formula(*steps):
    draft = Draft()
    value = draft.load(Source("source0", "float16", 64))
    for step in steps:
        value = draft.do(step, value)
    return draft.formula()


def matmul(batch, transposed=False, span=None, out="float32", cast=None):
    a, k = te.placeholder((batch, 8, 64), "float16"), te.reduce_axis((0, 64))
    b = te.placeholder((batch, 64, 32) if transposed else (batch, 32, 64), "float8_e5m2")
    scales = te.placeholder((32, 64))

    def total(z, i, j):
        product = a[z, i, k].astype("float32") * (b[z, k, j] if transposed else b[z, j, k]).astype("float32")
        return te.sum(product * scales[j, k // span] if span else product, k)

    sums = te.compute((batch, 8, 32), total)
    return recognised(
        te.create_prim_func([a, b, scales, te.compute(sums.shape, lambda *at: sums(*at).astype(out))]), cast
    )


ROW = encoding()
# Each has the name that version 1 of the records gave it, and its key.
OPERATORS = [
    (
        lambda: Linear(48, 64, ROW, encoding("e5m2", "tensor"), None, "float32"),
        "linear N=48 K=64, e4m3 by row x e5m2 by tensor, to float32",
        "linear n=48 k=64 x=float8_e4m3fn/row w=float8_e5m2/tensor out=float32",
    ),
    (
        lambda: Linear(
            8,
            64,
            "bfloat16",
            encoding(NF4, (1, 64)),
            "float16",
            "bfloat16",
            "fast",
            "shared",
            formula("relu", "exp"),
        ),
        "linear N=8 K=64, bfloat16 x nf4 by 1x64, then relu, exp, to bfloat16, float16 bias, "
        "fast accumulation, shared path",
        "linear n=8 k=64 x=bfloat16 w=nf4/1x64 out=bfloat16 bias=float16 epilogue=relu+exp fast cast=shared",
    ),
    (
        lambda: Linear(8, 64, "float32", "float16", "float32", "float32", epilogue=formula("astype")),
        "linear N=8 K=64, float32 x float16, then a cast, to float32, float32 bias",
        "linear n=8 k=64 x=float32 w=float16 out=float32 bias=float32 epilogue=astype",
    ),
    (
        lambda: Quantize(64, "float32", encoding("e2m1fn", "mx")),
        "quantize K=64, float32 to float4_e2m1fn by mx",
        "quantize k=64 x=float32 data=float4_e2m1fn/mx",
    ),
    (
        lambda: Quantize(64, "float16", ROW, formula("mean", "rsqrt"), keeps_values=True),
        "quantize K=64, float16 to e4m3 by row, after mean, rsqrt, keeping the values",
        "quantize k=64 x=float16 data=float8_e4m3fn/row prologue=mean+rsqrt keeps_values",
    ),
    (
        lambda: matmul(1),
        "matmul N=32 K=64, float16 x float8_e5m2, to float32",
        "matmul n=32 k=64 a=float16 b=float8_e5m2 out=float32",
    ),
    (
        lambda: matmul(3, transposed=True, span=32, out=fp8.register(E2M5), cast="direct"),
        "matmul N=32 K=64, float16 x float8_e5m2 transposed scaled every 32, to custom[e2m5], "
        "3 batches, direct path",
        "matmul n=32 k=64 a=float16 b=float8_e5m2 b_transposed b_scale_span=32 "
        "out=custom[e2m5] batches=3 cast=direct",
    ),
    (
        lambda: matmul(tirx.Var("batch", "int64")),
        "matmul N=32 K=64, float16 x float8_e5m2, to float32, batches",
        "matmul n=32 k=64 a=float16 b=float8_e5m2 out=float32 batches=free",
    ),
]


@pytest.mark.parametrize(("make", "old_name", "key"), OPERATORS, ids=[each[2] for each in OPERATORS])
def test_an_operator_keeps_its_key_and_finds_its_version_1_records(make, old_name, key):
    op, (found, ranges) = make(), migrated(old_name, (2, 16))
    assert op.key == key == found
    assert len(ranges) == len(op.sizes) and ranges[0] == (2, 16)


def test_attention_keeps_its_key():
    op = Attention(32, 8, 128, "bfloat16", ROW, ROW, "float16", 0.1, window=9, softcap=5.0)
    assert op.key == (
        "attention heads=32 kv_heads=8 width=128 q=bfloat16 k=float8_e4m3fn/row v=float8_e4m3fn/row "
        "out=float16 causal window=9 softcap"
    )


def test_grouped_and_gated_layers_keep_their_keys():
    draft = Draft()
    draft.do("multiply", draft.do("product"), draft.put(Step("product", start=24)))
    assert GroupedLinear(48, 64, ROW, ROW, None, "float32", epilogue=draft.formula(), groups=5).key == (
        "grouped_linear n=48 k=64 x=float8_e4m3fn/row w=float8_e4m3fn/row out=float32 epilogue=multiply "
        "gated groups=5"
    )


def test_convolutions_keep_their_keys():
    window, layer = (Slide(3, 2, 1, 1, 0), Slide(1)), Linear(48, 0, ROW, ROW, None, "float16")
    assert Convolution.of(layer, window, Operand((2, 9, 9, 64), "")).key == (
        "convolution n=48 k=192 x=float8_e4m3fn/row w=float8_e4m3fn/row out=float16 "
        "window=3x1/stride/2x1/padding/1+0x0+0"
    )
    image, filters = te.placeholder((2, 64, 9), "float8_e5m2"), te.placeholder((48, 64, 3), "float16")
    out = topi.nn.conv1d(image, filters, 2, 1, out_dtype="float32")
    assert recognised(te.create_prim_func([image, filters, out]), None).key == (
        "user_convolution n=48 k=192 a=float8_e5m2 b=float16 out=float32 "
        "window=3/stride/2/padding/1+1 copies=x+w+out"
    )


def test_configs_keep_their_names():
    layers = [Linear(4096, 4096, ROW, ROW, None, "bfloat16", cast=cast) for cast in (None, "native")]
    ops = *layers, matmul(1, transposed=True), Quantize(4096, "float32", ROW)
    ops += (Attention(4, 2, 64, ROW, ROW, ROW, "float32", 0.1),)
    targets = [resolve_target(each) for each in (HOPPER, {"kind": "llvm", "mcpu": "haswell"})]
    found = {(each.family, *each.knobs) for op in ops for target in targets for each in op.candidates(target)}
    tiled = "tile_m", "tile_n", "warps_m", "warps_n", "tile_k", "defers"
    assert found == {
        ("hopper_wide", "tile_n"),
        *(("hopper_wide", "tile_n", later) for later in ("split", "group_m", "slots")),
        ("hopper_transposed", "tokens", "group_m", "depth"),
        ("hopper_swapped", "rows", "tokens", "split", "blocks_per_sm", "teams"),
        ("mma_direct", "tile_n"),
        *((f"mma_{path}", *tiled) for path in ("register", "shared", "native")),
        ("cpu_dots", "tokens", "rows"),
        ("cpu_panels", "vectors", "rows", "depth", "panels"),
        ("cpu_strips", "tokens", "vectors"),
        ("attention_hopper", "overlaps", "takes_turns", "pairs"),
        ("attention_mma", "warps", "blocks_per_sm", "stages", "prefetch"),
        ("attention_cpu_dots", "keys", "panels"),
        ("attention_cpu_panels", "keys", "panels"),
        ("cuda_quantize_rows", "threads", "vectors"),
    }
