"""Whatever TVM fuses around a reduction, the rule that takes it keeps the result."""

import fusions
import pytest


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 300, 6))])
def test_fused_programs_are_right(first, target):
    assert not fusions.mistakes(range(first, first + 6), target)
