"""The mma kernels: each path, in each config, at the corners of its pipeline."""

import dataclasses

import pytest
import torch
from references import E2M5, E5M6, NF4, UE5M3
from support import assert_linear, encoding, kernels_of, needs_sanitizer, sanitize, unscaled

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import compute_capability, resolve_target
from tvm_fp8.ops import Linear
from tvm_fp8.runtime.linear import plan_linear
from tvm_fp8.schedules.core import records
from tvm_fp8.schedules.gemm.mma import heuristics as mma

PATHS = ["register", "shared", "direct", "native"]
ROWWISE = Linear(4096, 4096, encoding(), encoding("e5m2"), "float32", "bfloat16")
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def each_kernel(op, target, only=slice(None)):
    """Every variant by itself, so that small shapes reach those for large ones."""
    variants = mma.variants(op.gemm, compute_capability(target), 132)
    return [build(op.function([variant]), target) for variant in variants[only]]


@pytest.mark.parametrize("cast", PATHS)
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"])
def test_each_path_has_its_instructions_and_no_spills(cast, arch, tmp_path):
    op, target = dataclasses.replace(ROWWISE, cast=cast), resolve_target({"kind": "cuda", "arch": arch})
    if (cast, arch) == ("native", "sm_80"):
        with pytest.raises(ValueError, match="needs sm_89"):
            each_kernel(op, target)
        return
    (code,) = kernels_of(*each_kernel(op, target, only=slice(-1, None)), arch, tmp_path)
    # Hopper and sm_100 have no FP8 mma of their own, and their assembler casts in registers.
    has_fp8_cores = cast == "native" and arch in ("sm_89", "sm_120")
    assert ("QMMA.16832.F32.E4M3.E5M2" if has_fp8_cores else "HMMA.16816.F32") in code
    assert ("LDSM" in code) == (cast != "direct")
    assert ("LDGSTS" in code) == (cast in ("register", "native"))
    assert ("F2FP.F16.E4M3" in code) == (arch != "sm_80" and not has_fp8_cores)


@pytest.mark.parametrize(
    ("fields", "arch", "m", "schedule", "reason"),
    [
        ({}, "sm_80", 4096, "mma_register 128x128", "not sm_80"),
        ({}, "sm_86", 128, "mma_register 64x64", "sm_86 has no FP8 mma"),
        ({}, "sm_100", 4096, "mma_register", "sm_100 has no FP8 mma"),
        ({}, "sm_89", 4096, "mma_native", "not sm_89"),
        ({}, "sm_120", 1, "mma_direct", "not sm_120"),
        ({"x": "float16"}, "sm_120", 4096, "mma_register", "e5m2 on both sides"),
        ({"k": 712}, "sm_90a", 4096, "mma_register", "multiple of 16 bytes"),
        ({"x": "float16", "w": encoding(NF4)}, "sm_89", 4096, "mma_shared", "not sm_89"),
        ({"cast": "shared"}, "sm_90a", 1, "mma_shared", "cast='shared' was asked for"),
    ],
)
def test_the_default_path(fields, arch, m, schedule, reason):
    target = resolve_target({"kind": "cuda", "arch": arch})
    (choice,) = records.choices(dataclasses.replace(ROWWISE, **fields), target, m)
    assert choice.schedule.startswith(schedule) and reason in choice.declined


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cast": "native", "x": "float16"}, "both sides, not float16 by float8_e5m2"),
        ({"cast": "register", "x": "float32", "w": encoding("e2m1fn")}, "use 'shared'"),
        ({"cast": "native", "w": encoding("e4m3", (1, 16))}, "span a multiple of 32"),
    ],
)
def test_a_path_that_cannot_take_the_operands_says_so(fields, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(ROWWISE, **fields).variants(resolve_target({"kind": "cuda", "arch": "sm_89"}))


def test_a_cpu_has_no_paths():
    with pytest.raises(ValueError, match="for a CPU"):
        fp8.linear(torch.ones(1, 4), unscaled(torch.ones(1, 4), "cpu"), cast="register")


def run(kernel, x, w, bias, out_dtype):
    op, m, inputs = plan_linear(x, w, bias, out_dtype)
    out = torch.full((m + 3, op.n), float("nan"), dtype=out_dtype, device="cuda")
    kernel(*(tensor.argument(*op.operands(m)[name]) for name, tensor in inputs.items()), out[:m])
    assert out[m:].isnan().all()
    return out[:m]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cast", "arch"),
    [
        (cast, arch)
        for cast in PATHS
        for arch in ("sm_80", "sm_89", None)
        if (cast, arch) != ("native", "sm_80")
    ],
)
def test_small_integers_are_exact(cast, arch, older_gpu):
    x, w = (torch.randint(-4, 5, (rows, 464)) for rows in (300, 200))
    operands = unscaled(x, "cuda"), unscaled(w, "cuda", "float8_e5m2")
    for kernel in each_kernel(plan_linear(*operands, cast=cast)[0], older_gpu(arch)):
        assert torch.equal(run(kernel, *operands, None, F32).cpu(), (x @ w.T).float())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cast", "x_as", "w_as", "n", "k", "out_dtype"),
    [
        ("register", BF16, ("e4m3", "row"), 258, 1104, BF16),
        ("register", F16, ("e5m2", "tensor"), 131, 36, F16),
        ("register", F32, ("e4m3", (128, 128)), 200, 320, F32),
        ("register", ("e4m3", (1, 128)), ("e4m3", (128, 128)), 300, 712, F32),
        ("register", ("e5m2", "row"), ("e4m3", "row"), 67, 603, F32),
        ("native", ("e4m3", "mx"), ("e5m2", "mx"), 140, 328, F32),
        ("native", ("e4m3", "row"), ("e4m3", (7, 96)), 140, 300, BF16),
        ("shared", BF16, ("e4m3", (1, 64)), 140, 528, F32),
        ("shared", ("e4m3", (3, 5)), ("e4m3", "row"), 70, 130, F32),
        ("shared", F16, ("e2m1fn", "mx"), 150, 272, F32),
        ("shared", BF16, (NF4, (1, 64)), 70, 200, F32),
        ("shared", (E2M5, "row"), (E5M6, "row"), 129, 72, F32),
        ("shared", (UE5M3, "row"), ("e8m0fnu", "row"), 20, 50, F32),
        ("direct", BF16, ("e4m3", "row"), 300, 4368, F32),
        ("direct", F32, ("e5m2", (1, 128)), 35, 603, F32),
        ("direct", ("e4m3", "mx"), ("e2m3fn", "mx"), 270, 1000, F32),
    ],
    ids=lambda value: (
        "-".join(str(getattr(v, "name", v)) for v in value) if isinstance(value, tuple) else str(value)
    ),
)
def test_against_float64(cast, x_as, w_as, n, k, out_dtype, older_gpu):
    def uneven(rows, held_as):
        values = (
            torch.randn(rows, k, device="cuda")
            * torch.rand(rows, 1, device="cuda")
            * torch.rand(k, device="cuda")
        )
        if not isinstance(held_as, tuple):
            return values.to(held_as)
        return fp8.quantize(values if fp8.get_format(held_as[0]).signed else values.abs(), *held_as)

    w, bias = uneven(n, w_as), torch.randn(n, device="cuda")
    for kernel in each_kernel(
        plan_linear(uneven(1, x_as), w, bias, out_dtype, cast=cast)[0], older_gpu(None)
    ):
        for m in (1, 17, 129, 2200):
            x = uneven(m, x_as)
            exact = x.dequantize() if isinstance(x_as, tuple) else x
            # Only the native path may keep as few bits as Hopper's FP8 tensor cores.
            got = run(kernel, x, w, bias, out_dtype)
            assert_linear(got, exact, w.dequantize(), bias, truncates=cast == "native")


@pytest.mark.gpu
def test_an_infinite_weight_stays_infinite_against_float32():
    w = unscaled([[float("inf"), 1, 0], [1, 1, 1]], "cuda", "float8_e5m2")
    for m in (1, 40):
        assert fp8.linear(torch.ones(m, 3, device="cuda"), w).tolist() == [[float("inf"), 3]] * m


@pytest.mark.gpu
@needs_sanitizer
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("cast", PATHS)
def test_clean_under_the_sanitizer(cast, tool):
    sanitize(tool, "sanitized.py", cast)
