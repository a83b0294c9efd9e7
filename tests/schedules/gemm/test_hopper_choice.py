"""Which of Hopper's kernels the cost model picks. It needs no GPU."""

import pytest
from support import HOPPER, encoding

from tvm_fp8.bench.grids import SEEDED_SHAPES
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import Linear
from tvm_fp8.schedules.core.variant import variant_for


@pytest.mark.parametrize("x", [encoding(), "bfloat16"], ids=["rowwise", "weight-only"])
def test_long_inputs_get_a_persistent_kernel(x):
    """The swapped kernel reads all of A again for each column of tiles, so a large A would not stay in L2."""
    for n, k in {shape[1:] for shape in SEEDED_SHAPES}:
        variants = Linear(n, k, x, encoding(), None, "bfloat16").variants(resolve_target(HOPPER))
        chosen = {variant_for([m], variants).family for m in range(1100, 20000, 61)}
        assert chosen <= {"hopper_wide", "hopper_transposed"}, (n, k)
