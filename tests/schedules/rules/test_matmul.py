"""Matmuls as users write them."""

import numpy as np
import pytest
import tvm
from references import E2M5, decoded, rounded
from support import HOPPER, kernels_of, needs_hopper, relax_module, run_relax, run_tir, variable
from tvm import relax, s_tir, te, tirx
from tvm.relax import op as R
from tvm.s_tir import dlight
from tvm.script import tirx as T

import tvm_fp8 as fp8

E4M3, E5M2, RANDOM = "float8_e4m3fn", "float8_e5m2", np.random.default_rng(0)
ADA = {"kind": "cuda", "arch": "sm_89"}


def wide(value):
    return value.astype("float32")


def einsum(spec, sizes, dtypes=(E4M3, E4M3), term=lambda a, b: wide(a) * wide(b)):
    *inputs, output = spec.replace("->", ",").split(",")
    tensors = [
        te.placeholder([sizes[axis] for axis in axes], dtype)
        for axes, dtype in zip(inputs, dtypes, strict=True)
    ]
    k = te.reduce_axis((0, sizes["k"]))

    def element(*indices):
        at = dict(zip(output, indices, strict=True)) | {"k": k}
        return te.sum(
            term(*(t(*(at[axis] for axis in axes)) for t, axes in zip(tensors, inputs, strict=True))), k
        )

    return [*tensors, te.compute([sizes[axis] for axis in output], element)]


def integers(*shape):
    return RANDOM.integers(-3, 4, shape).astype(np.float32)


SIZES = {"b": 3, "h": 2, "m": 80, "n": 144, "k": 208}
ODD = {"b": 3, "h": 2, "m": 37, "n": 51, "k": 77}
LARGE = {"b": 12, "m": 400, "n": 336, "k": 336}
# The last is the schedule on Hopper.
MATMULS = [
    ("mk,nk->mn", SIZES | {"m": 2000, "n": 1104}, (E4M3, E5M2), None, "hopper_wide"),
    ("bmk,nk->bmn", SIZES, ("bfloat16", E4M3), None, "hopper_swapped"),
    ("k,nk->n", SIZES, (E4M3, E4M3), None, "hopper_swapped"),
    ("mk,nk->mn", dict.fromkeys("mnk", 16), (E4M3, E4M3), None, "hopper_swapped"),
    *(
        ("mk,kn->mn", dict.fromkeys("mnk", 16), (E4M3, E4M3), cast, f"mma_{cast}")
        for cast in ("register", "native")
    ),
    ("bmk,bkn->bmn", LARGE, (E4M3, E4M3), None, "mma_register 128x128"),
    ("bkm,bkn->bmn", LARGE, (E5M2, "float16"), None, "mma_register 128x128"),
    ("bkm,kn->bmn", LARGE, ("bfloat16", E4M3), "shared", "mma_shared 128x128"),
    ("km,kn->mn", ODD, (E4M3, E5M2), "native", "mma_native"),
    ("mk,kn->nm", SIZES, (E4M3, "float32"), None, "mma_register"),
    ("bmhk,bnhk->bhmn", SIZES, (E4M3, E4M3), None, "hopper"),
    ("bmk,bnk->bmn", LARGE, (E4M3, E5M2), None, "hopper_transposed"),
    ("bmk,bnk->bmn", LARGE | {"m": 500}, (E4M3, E5M2), None, "hopper_wide"),
    ("mk,bnk->bmn", SIZES, ("float32", E4M3), None, "hopper_swapped"),
    ("mkb,knb->bmn", ODD, (E4M3, E4M3), None, "mma_register"),
    ("bmk,bkn->bmn", ODD, (E4M3, "float16"), "direct", "mma_direct"),
    ("bkm,nk->bmn", SIZES | {"m": 1}, (E4M3, E5M2), None, "hopper_swapped"),
    ("km,kn->mn", SIZES | {"m": 1, "n": 1}, (E4M3, E5M2), None, "hopper_swapped"),
    ("mk,bnk->bmn", SIZES | {"m": 9, "k": 1}, (E4M3, E5M2), None, "mma_direct"),
    ("mk,kn->mn", SIZES, ("float4_e2m1fn", "float8_e4m3fnuz"), None, "mma_shared"),
]
each_matmul = pytest.mark.parametrize(("spec", "sizes", "dtypes", "cast", "schedule"), MATMULS, ids=str)


@each_matmul
def test_the_schedule_on_hopper(spec, sizes, dtypes, cast, schedule, tmp_path):
    executable = fp8.compile(einsum(spec, sizes, dtypes), HOPPER, cast=cast)
    ((choice,), (code,)) = fp8.explain(executable), kernels_of(executable, "sm_90a", tmp_path)
    assert choice.schedule.startswith(schedule) and "MMA" in code
    assert choice.declined or schedule.startswith("hopper")


@pytest.mark.gpu
@each_matmul
def test_small_integers_are_exact(spec, sizes, dtypes, cast, schedule):
    values = [integers(*(sizes[axis] for axis in axes)) for axes in spec.split("->")[0].split(",")]
    inputs = [each.astype(dtype) for each, dtype in zip(values, dtypes, strict=True)]
    inputs = [each.view(np.uint8) if each.itemsize == 1 else each for each in inputs]
    expected, executable = (
        np.einsum(spec, *values),
        fp8.compile(einsum(spec, sizes, dtypes), "cuda", cast=cast),
    )
    np.testing.assert_array_equal(run_tir(executable, "cuda", inputs, expected.shape, "float32"), expected)


def scaled_layer(out_dtype, span=None):
    """Symbolic M, casts in stages of their own, scales inside the sum, and an epilogue of two stages."""
    m, k = tirx.Var("m", "int64"), te.reduce_axis((0, 256))
    x, w = te.placeholder((m, 256), E4M3), te.placeholder((264, 256), E4M3)
    x_scale, w_scale = te.placeholder((m,)), te.placeholder((264, -(-256 // (span or 256))))
    residual = te.placeholder((m, 264), "float16")
    x16 = te.compute(x.shape, lambda *at: x(*at).astype("float16"))
    total = te.compute(
        (m, 264),
        lambda i, j: te.sum(
            wide(x16[i, k]) * x_scale[i] * (wide(w[j, k]) * w_scale[j, k // span if span else 0]), k
        ),
    )
    added = te.compute(total.shape, lambda i, j: total[i, j] + wide(residual[i, j]))
    out = te.compute(total.shape, lambda i, j: tirx.max(added[i, j], 0.0).astype(out_dtype))
    return [x, w, x_scale, w_scale, residual, out]


LAYERS = [
    ("float16", None, None),
    ("float32", 128, None),
    (E4M3, None, None),
    (E4M3, 24, None),
    ("e2m5", None, "direct"),
]


def dtype_of(name):
    return fp8.register(E2M5) if name == "e2m5" else name


@pytest.mark.parametrize(("out_dtype", "span", "cast"), LAYERS)
def test_an_epilogue_is_fused(out_dtype, span, cast, tmp_path):
    executable = fp8.compile(scaled_layer(dtype_of(out_dtype), span), HOPPER, cast=cast)
    kernels = kernels_of(executable, "sm_90a", tmp_path)
    assert len(kernels) <= len(fp8.explain(executable))
    assert all(("HMMA" if span or cast else "QGMMA") in code for code in kernels)


@pytest.mark.gpu
@pytest.mark.parametrize(("out_dtype", "span", "cast"), LAYERS)
def test_scales_and_an_epilogue_for_any_m(out_dtype, span, cast):
    executable = fp8.compile(scaled_layer(dtype_of(out_dtype), span), "cuda", cast=cast)
    w, w_scale = integers(264, 256), 2.0 ** (integers(264, -(-256 // (span or 256))) - 4)
    for m in (0, 1, 40, 300, 9000):
        x, x_scale, residual = integers(m, 256), 2.0 ** integers(m), integers(m, 264)
        expected = np.maximum(
            x * x_scale[:, None] @ (w * w_scale.repeat(span or 256, 1)[:, :256]).T + residual, 0
        )
        inputs = [x.astype(E4M3), w.astype(E4M3), x_scale, w_scale, residual.astype(np.float16)]
        if out_dtype in ("float16", "float32"):
            got = run_tir(executable, "cuda", inputs, (m, 264), out_dtype)
            np.testing.assert_array_equal(got, expected.astype(out_dtype))
        else:
            got, fmt = run_tir(executable, "cuda", inputs, (m, 264), "uint8"), fp8.get_format(out_dtype)
            np.testing.assert_array_equal(decoded(got, fmt), rounded(expected, fmt))


def in_relax():
    batch, length = tirx.Var("batch", "int64"), tirx.Var("length", "int64")
    params = [variable("x", (batch, length, 64), E4M3), variable("y", (batch, 64, 48), E4M3)]
    return relax_module(params, lambda x, y: R.nn.relu(R.matmul(x, y, out_dtype="float32")))


def quantized_layer(weight):
    x = variable("x", (tirx.Var("m", "int64"), 64))
    return fp8.quantize_module(relax_module([x], lambda x: R.linear(x, relax.const(weight))))[0]


def linear_in_relax(x_dtype):
    params = [variable("x", (2, tirx.Var("m", "int64"), 64), x_dtype), variable("w", (48, 64), E4M3)]
    return relax_module(params, lambda x, w: R.nn.relu(R.linear(x, w, out_dtype="float32")))


def test_a_relax_linear_layer_is_one_wgmma_function():
    choices = fp8.explain(fp8.compile(linear_in_relax("float16"), HOPPER))
    assert len({choice.kernel for choice in choices}) == 1 and "wgmma" in choices[0].instruction


@pytest.mark.parametrize("x_dtype", [E5M2, "float32"])
def test_a_relax_linear_layer_is_exact(x_dtype, target):
    x, w = integers(2, 70, 64), integers(48, 64)
    got = run_relax(fp8.compile(linear_in_relax(x_dtype), target), target, x.astype(x_dtype), w.astype(E4M3))
    np.testing.assert_array_equal(got, np.maximum(x @ w.T, 0))


@pytest.mark.parametrize(("axis", "schedule"), [("m", "none"), ("n", "none"), ("k", "mma")])
def test_an_empty_matmul_compiles_and_an_empty_result_has_no_kernel(axis, schedule):
    (choice,) = fp8.explain(fp8.compile(einsum("mk,nk->mn", SIZES | {axis: 0}), ADA))
    assert choice.schedule.startswith(schedule)


def test_cast_reaches_relax_matmuls_and_quantized_layers():
    for mod in (in_relax(), quantized_layer(integers(48, 64))):
        schedules = {
            choice.schedule.split()[0] for choice in fp8.explain(fp8.compile(mod, ADA, cast="direct"))
        }
        assert schedules - {"cuda_quantize_rows,"} == {"mma_direct"}


@pytest.mark.gpu
def test_relax_on_the_gpu():
    x, y, w = integers(3, 70, 64), integers(3, 64, 48), integers(48, 64)
    got = run_relax(fp8.compile(in_relax(), "cuda"), "cuda", x.astype(E4M3), y.astype(E4M3))
    np.testing.assert_array_equal(got, np.maximum(x @ y, 0))
    got = run_relax(fp8.compile(quantized_layer(w), "cuda", cast="shared"), "cuda", x[0])
    np.testing.assert_allclose(got, fp8.linear(fp8.quantize(x[0]), fp8.quantize(w)), atol=1e-4)


@T.prim_func(s_tir=True)
def in_tvmscript(a: T.Buffer((64, 64), E4M3), b: T.Buffer((64, 64), E4M3), c: T.Buffer((64, 64), "float32")):
    for k, j, i in T.grid(64, 64, 64):
        with T.sblock("c"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                c[vi, vj] = T.float32(0)
            c[vi, vj] = T.Cast("float32", b[vj, vk]) * T.Cast("float32", a[vi, vk]) + c[vi, vj]


def through_dlight(target, cast=None):
    with tvm.target.Target(target):
        mod = dlight.ApplyDefaultSchedule(fp8.MatmulRule(cast), dlight.gpu.Fallback())(
            tvm.IRModule.from_expr(in_tvmscript)
        )
    return tvm.compile(mod, target, tir_pipeline="tvm_fp8")


def test_the_rule_works_in_dlight(tmp_path):
    assert "QMMA" in kernels_of(through_dlight(ADA, "native"), "sm_89", tmp_path)[0]


@pytest.mark.gpu
@needs_hopper
def test_the_rule_in_dlight_on_the_gpu():
    a, b = integers(64, 64), integers(64, 64)
    got = run_tir(through_dlight(HOPPER), "cuda", [a.astype(E4M3), b.astype(E4M3)], (64, 64), "float32")
    np.testing.assert_array_equal(got, a @ b.T)


def square(element, then=None):
    a, b, k = te.placeholder((32, 32), E4M3), te.placeholder((32, 32), E4M3), te.reduce_axis((0, 32))
    c = te.compute((32, 32), lambda i, j: element(a, b, i, j, k))
    return [a, b, c if then is None else te.compute((32, 32), lambda i, j: then(c, i, j))]


def plain(a, b, i, j, k):
    return te.sum(wide(a[i, k]) * wide(b[j, k]), k)


def first_half_of_k():
    a, b, k = te.placeholder((32, 64), E4M3), te.placeholder((32, 64), E4M3), te.reduce_axis((0, 32))
    return [a, b, te.compute((32, 32), lambda i, j: plain(a, b, i, j, k))]


def split_by_hand():
    schedule = s_tir.Schedule(in_tvmscript)
    schedule.split(schedule.get_loops(schedule.get_sblock("c"))[0], [None, 5])
    return schedule.mod


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (lambda: square(lambda a, b, i, j, k: te.sum(a[i, k] * b[j, k], k)), "each step rounds"),
        (lambda: square(lambda a, b, i, j, k: te.sum(wide(a[i, k] * b[j, k]), k)), "not a product of two"),
        (
            lambda: square(lambda a, b, i, j, k: te.max(wide(a[i, k]) * wide(b[j, k]), k)),
            "not a sum from zero",
        ),
        (lambda: square(lambda a, b, i, j, k: te.sum(wide(a[31 - i, k]) * wide(b[j, k]), k)), "sliced"),
        (
            lambda: square(lambda a, b, i, j, k: te.sum(wide(a[i, k].astype(E5M2)) * wide(b[j, k]), k)),
            "is rounded",
        ),
        (
            lambda: square(lambda a, b, i, j, k: te.sum(wide(a[i, k]) * wide(b[j, k]) * wide(i + j + k), k)),
            "M, N and K",
        ),
        (lambda: square(plain, then=lambda c, i, j: c[i, j] + c[j, i]), "not elementwise"),
        (lambda: einsum("mk,nk->mn", SIZES | {"k": tirx.Var("k", "int32")}), "symbolic"),
        (lambda: einsum("mmk,nk->mn", SIZES), "diagonal"),
        (lambda: einsum("k,k->", SIZES), "single number"),
        (first_half_of_k, "sliced"),
    ],
)
def test_what_only_looks_like_a_matmul_is_declined(program, reason):
    with pytest.raises(ValueError, match=f"there is none.*{reason}"):
        fp8.compile(program(), HOPPER, cast="register")


@pytest.mark.parametrize("cast", [None, "register"])
def test_loops_that_no_rule_can_bind_are_refused(cast):
    with pytest.raises(ValueError, match=r"no schedule for a GPU.*its loops are split"):
        fp8.compile(split_by_hand(), HOPPER, cast=cast)


@pytest.mark.parametrize(
    ("target", "cast", "message"),
    [
        ("llvm", "shared", "for a CPU"),
        ({"kind": "cuda", "arch": "sm_80"}, "native", "needs sm_89"),
        (ADA, 1, "one of"),
    ],
)
def test_a_path_that_the_target_lacks_is_refused(target, cast, message):
    with pytest.raises(ValueError, match=message):
        fp8.compile(in_tvmscript, target, cast=cast)
