"""The convolution operator in each family of kernels, against float64."""

import random

import pytest
import torch
from convolutions import KINDS, SAME, check, operator, patches, seeded
from support import HOPPER, kernels_of, needs_hopper, needs_sanitizer, sanitize

from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.schedules.core.windows import Slide
from tvm_fp8.schedules.gemm.hopper import convolution

SEEDS = [*range(13), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(13, 200))]


def test_the_reference_is_torchs_convolution():
    x, w = torch.randn(2, 9, 11, 3).double(), torch.randn(4, 3, 2, 3).double()
    expected = torch.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), None, (2, 1), (1, 3), (1, 2))
    got = patches(x, (Slide(3, 2, 1, 1, 1), Slide(2, 1, 2, 3, 3))) @ w.flatten(1).T
    torch.testing.assert_close(got, expected.permute(0, 2, 3, 1))


@pytest.mark.parametrize("seed", SEEDS)
def test_seeded_shapes(seed, device, target):
    op, shape = seeded(seed)
    check(op, shape, [random.Random(seed).choice(op.variants(resolve_target(target)))], device)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm_80", "sm_89"])
@pytest.mark.parametrize("kind", ["rowwise", "per-tensor", "bfloat16"])
def test_older_gpus(kind, arch, older_gpu):
    op, target = (
        operator(kind, SAME, shape := (3, 9, 10, 96), 72),
        resolve_target({"kind": "cuda", "arch": arch}),
    )
    check(op, shape, op.variants(target)[-1:], "cuda", lambda: older_gpu(arch))


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    ("kind", "channels", "out_dtype"),
    [
        ("rowwise", 256, "bfloat16"),
        ("rowwise", 192, "float8_e4m3fn"),
        ("bfloat16", 136, "float8_e4m3fn"),
        ("weight-only", 128, "float16"),
    ],
)
@pytest.mark.parametrize("part", range(3))
def test_every_hopper_config_walks_through_several_tiles(kind, channels, out_dtype, part):
    op = operator(kind, SAME, shape := (5, 13, 11, channels), 304, out_dtype, has_epilogue=True)
    assert not convolution.decline(op.gemm)
    for variant in convolution.candidates(op.gemm, sm_count=2)[part::3]:
        check(op, shape, [variant], "cuda")


@pytest.mark.parametrize(
    ("window", "image", "on_wgmma"),
    [
        ((Slide(3, 8, 127, 127, 127), Slide(1)), (20, 3), True),
        ((Slide(1), Slide(2, 1, 254, 127, 127)), (2, 300), True),
        ((Slide(3, 1, 128, 128, 128), Slide(1)), (20, 3), False),
        ((Slide(3, 1, 512, 1024, 0),), (700,), True),
        ((Slide(2, 9),), (100,), False),
        ((Slide(3, 2, 1, -2, -1),), (100,), True),
        ((Slide(1, 1, 1, 4, 4),) * 2, (1, 1), True),
        ((Slide(1),) * 2, (7, 5), True),
    ],
)
def test_the_limits_of_tma(window, image, on_wgmma, device, target):
    op = operator("rowwise", window, shape := (2, *image, 64), 32)
    assert op.variants(resolve_target(HOPPER))[-1].family.startswith("hopper") == on_wgmma
    check(op, shape, op.variants(resolve_target(target))[-1:], device)


def test_an_image_whose_sides_are_free(device, target):
    op = operator("rowwise", (Slide(3, 2, 1, 1, 0), Slide(2, 1, 3, 0, 2)), (1, None, None, 128), 64)
    for shape in ((1, 2, 2, 128), (3, 40, 31, 128)):
        check(op, shape, op.variants(resolve_target(target)), device)


@pytest.mark.parametrize(
    ("kind", "channels", "out_dtype", "arch", "instruction"),
    [
        ("rowwise", 128, "bfloat16", "sm_90a", "IM2COL"),
        ("per-tensor", 96, "float8_e4m3fn", "sm_90a", "IM2COL"),
        ("mxfp4", 128, "bfloat16", "sm_90a", "IM2COL"),
        ("bfloat16", 8, "bfloat16", "sm_90a", "HMMA"),
        ("rowwise", 128, "float8_e4m3fn", "sm_89", "QMMA"),
        *(pytest.param(kind, 256, "float32", "sm_80", "HMMA", marks=pytest.mark.slow) for kind in KINDS),
    ],
)
def test_the_kernels_compile_with_no_spill(kind, channels, out_dtype, arch, instruction, tmp_path):
    op, target = (
        operator(kind, SAME, (1, 14, 14, channels), 256, out_dtype, True),
        resolve_target({"kind": "cuda", "arch": arch}),
    )
    kernels = kernels_of(build(op.function(op.variants(target)), target), arch, tmp_path)
    assert kernels and all(instruction in each for each in kernels)


@pytest.mark.gpu
@needs_sanitizer
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_clean_under_the_sanitizer(tool):
    sanitize(tool, "sanitized_convolution.py")
