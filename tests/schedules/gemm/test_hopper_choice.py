"""Which of Hopper's kernels the cost model picks. It needs no GPU."""

import itertools
import re

import pytest
from references import E2M5, NF4, POSIT8
from support import HOPPER, encoding, kernels_of

from tvm_fp8.bench.grids import SEEDED_SHAPES
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import Linear
from tvm_fp8.schedules.core.variant import variant_for

ROW, BLOCKS = (encoding(), encoding()), (encoding("e4m3", (1, 128)), encoding("e4m3", (128, 128)))
REAL_LAYERS = sorted({shape[1:] for shape in SEEDED_SHAPES} | {(3584, 18944)})


@pytest.mark.parametrize("x", [encoding(), "bfloat16"], ids=["rowwise", "weight-only"])
def test_long_inputs_get_a_persistent_kernel(x):
    """The swapped kernel reads all of A again for each column of tiles, so a large A would not stay in L2."""
    for n, k in REAL_LAYERS:
        variants = Linear(n, k, x, encoding(), None, "bfloat16").variants(resolve_target(HOPPER))
        chosen = {variant_for([m], variants).family for m in (*range(1100, 20000, 863), 5914, 6063)}
        assert chosen <= {"hopper_wide", "hopper_transposed"}, (n, k)


@pytest.mark.parametrize("fmt", ["e4m3", "e5m2", "e2m1fn", E2M5, NF4, POSIT8], ids=lambda x: str(x)[:18])
def test_any_operands_get_a_kernel_for_any_m(fmt):
    scalings, inputs = ["row", "mx", (1, 64), (1, 128), (128, 128)], ["float32", "float16", "bfloat16"]
    inputs += [encoding(fmt, "row"), encoding("e4m3", (1, 128)), encoding("e4m3", "mx")]
    for x, scaling, (n, k) in itertools.product(inputs, scalings, [(48, 64), (4096, 4096)]):
        w = encoding(fmt, scaling, packed=fmt in ("e2m1fn", NF4))
        variants = Linear(n, k, x, w, "float32", "float32").variants(resolve_target(HOPPER))
        assert all(variant_for([m], variants).takes([(m, m)]) for m in (1, 17, 33, 64, 65, 5000))


@pytest.mark.parametrize(
    ("x", "w", "accumulate", "families"),
    [
        (*ROW, "fast", "hopper_swapped"),
        *(
            pytest.param(*each, "hopper", marks=pytest.mark.slow)
            for each in [
                (*ROW, "float32"),
                (*ROW, "fast"),
                (*BLOCKS, "float32"),
                ("bfloat16", "bfloat16", "float32"),
                ("bfloat16", encoding(), "float32"),
                ("float32", encoding(), "float32"),
                ("bfloat16", BLOCKS[1], "float32"),
                ("bfloat16", encoding("e2m1fn", "nvfp4", packed=True), "float32"),
                (encoding("e4m3", "mx"), encoding("e4m3", "mx"), "float32"),
            ]
        ),
    ],
    ids=str,
)
def test_each_config_that_a_real_layer_gets_fits_the_registers(x, w, accumulate, families, tmp_path):
    """One config that ptxas refuses would fail its layer at every M."""
    target, found = resolve_target(HOPPER), {}
    for n, k in REAL_LAYERS:
        op = Linear(n, k, x, w, None, "bfloat16", accumulate)
        for variant in op.variants(target):
            if variant.family.startswith(families):
                found[re.sub(r" split=\d", "", variant.config)] = op, variant
    assert len(found) >= 5
    for op, variant in found.values():
        (code,) = kernels_of(build(op.function([variant]), target), "sm_90a", tmp_path)
        assert "GMMA" in code, variant.config


def test_operands_of_three_terms_each_fit_the_registers(tmp_path):
    op = Linear(48, 64, "float32", encoding(NF4, (1, 64), True), "float32", "float32")
    executable = build(op.function(op.variants(target := resolve_target(HOPPER))), target)
    assert all("HGMMA" in code for code in kernels_of(executable, "sm_90a", tmp_path))


@pytest.mark.parametrize("family", ["hopper_wide tile_n=256", "hopper_transposed tokens=256"])
def test_both_halves_of_a_tile_are_multiplied_when_k_is_one_tile(family, tmp_path):
    """With no loop around them, ptxas can take the two halves' sums for the same."""
    op, target = Linear(4096, 128, encoding(), encoding(), None, "bfloat16"), resolve_target(HOPPER)
    variant = next(each for each in op.candidates(target) if each.config.startswith(family))
    (code,) = kernels_of(build(op.function([variant]), target), "sm_90a", tmp_path)
    assert code.count("QGMMA") == 8
