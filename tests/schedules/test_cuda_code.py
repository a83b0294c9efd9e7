"""Every kernel family through the real CUDA compiler, with no GPU."""

import dataclasses
import re

import pytest
from references import NF4
from support import encoding, kernels_of

from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import Linear, Quantize
from tvm_fp8.schedules.core import records

ROWWISE = Linear(4096, 4096, encoding(), encoding(), None, "bfloat16")


def changed(**fields):
    return dataclasses.replace(ROWWISE, **fields)


def machine_code(op, arch, folder):
    target = resolve_target({"kind": "cuda", "arch": arch})
    return kernels_of(build(op.function(op.variants(target)), target), arch, folder)


@pytest.mark.parametrize(
    ("op", "instruction"),
    [
        (ROWWISE, "QGMMA"),
        (changed(k=14336, x=encoding("e4m3", (1, 128)), w=encoding("e4m3", (128, 128))), "QGMMA"),
        (changed(accumulate="fast", bias_dtype="float16", out_dtype="float16"), "QGMMA"),
        (
            changed(x=encoding("e5m2", "tensor"), bias_dtype="float32", out_dtype="float32"),
            "QGMMA",
        ),
        (changed(n=50257, k=768), "QGMMA"),
        (changed(x="bfloat16"), "HGMMA"),
        (changed(x="float16", w=encoding("e5m2")), "HGMMA"),
        (changed(x="float32"), "HGMMA"),
        (changed(x="float32", w=encoding("e5m2")), "HGMMA"),
        (changed(x="bfloat16", w=encoding("e2m1fn", "nvfp4", packed=True)), "HGMMA"),
        (changed(x="float16", w=encoding("e2m1fn", "mx", packed=True), k=2880), "HGMMA"),
        (changed(x=encoding("e4m3", "mx"), w=encoding("e4m3", "mx")), "HGMMA"),
        (changed(x=encoding("e4m3fnuz"), w=encoding("e4m3fnuz")), "HGMMA"),
    ],
    ids=str,
)
def test_hopper_kernels_use_wgmma_and_tma_with_no_spills(op, instruction, tmp_path):
    kernels = machine_code(op, "sm_90a", tmp_path)
    assert len(kernels) >= 2
    for kernel in kernels:
        assert instruction in kernel and "UTMALDG" in kernel
        before_the_wait, _ = kernel.split("ACQBULK", 1)
        assert not re.search(r"\b(LDG|STG|UTMALDG)", before_the_wait)
        assert "CONSTANT" not in kernel  # loads that the compiler may move ahead of that wait


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a", "sm_120"])
def test_quantize_compiles_for_each_architecture(arch, tmp_path):
    assert "LDG.E.128" in machine_code(Quantize(4096, "bfloat16", encoding()), arch, tmp_path)[0]
    assert len(machine_code(Quantize(7, "float32", encoding("e5m2", "tensor")), arch, tmp_path)) == 3


@pytest.mark.parametrize(
    "held_as",
    [
        encoding("e4m3", (64, 64)),
        encoding("e2m1fn", "mx"),
        encoding(NF4, (1, 64)),
        encoding("e2m1fn", "nvfp4", True),
    ],
    ids=str,
)
def test_other_formats_and_scalings_compile(held_as, tmp_path):
    op = changed(x=held_as, w=held_as, cast="shared" if held_as.scaling == "mx" else None)
    assert all("HMMA" in kernel for kernel in machine_code(op, "sm_90a", tmp_path))
    assert "LDG.E.128" in machine_code(Quantize(4096, "bfloat16", held_as), "sm_80", tmp_path)[0]


def test_a_table_of_values_that_need_several_terms_runs_on_wgmma(tmp_path):
    op = changed(x="bfloat16", w=encoding(NF4, (1, 64), packed=True))
    assert all("HGMMA" in kernel for kernel in machine_code(op, "sm_90a", tmp_path))


@pytest.mark.parametrize(
    ("op", "arch", "reason"),
    [
        (changed(x="bfloat16", w=encoding("e4m3", (1, 24))), "sm_90a", "a power of two from 16, not 24"),
        (changed(x=encoding("e4m3", (1, 64))), "sm_90a", "span K or a multiple of 128"),
        (changed(k=712), "sm_90a", "multiple of 16 bytes"),
        (changed(n=50257), "sm_90a", "N=50257"),
        (ROWWISE, "sm_89", "Hopper"),
    ],
)
def test_a_slower_schedule_says_why(op, arch, reason):
    (choice,) = records.choices(op, resolve_target({"kind": "cuda", "arch": arch}), 4096)
    assert reason in choice.declined


def test_small_and_large_m_get_different_kernels():
    target = resolve_target({"kind": "cuda", "arch": "sm_90a"})
    (small,), (large,) = (records.choices(ROWWISE, target, m) for m in (1, 4096))
    assert small.schedule.startswith("hopper_swapped") and large.schedule.startswith("hopper_wide")
    assert not small.declined and not large.declined
