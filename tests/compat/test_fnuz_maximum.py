import numpy as np
import pytest
from tvm import te, tirx

import tvm_fp8 as fp8

FNUZ = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3b11fnuz"]


@pytest.mark.parametrize("name", FNUZ)
def test_stock_tvm_takes_the_least_value_to_be_zero(name):
    assert tirx.min_value(name).value == 0


@pytest.mark.parametrize("name", FNUZ)
def test_our_maximum_reaches_the_least_value(name):
    x, k, out = te.placeholder((2,), name), te.reduce_axis((0, 2)), np.zeros(1, name)
    least = -fp8.get_format(name).max
    fp8.compile([x, te.compute((1,), lambda _: te.max(x[k], k))], "llvm")(np.full(2, least, name), out)
    assert out.astype(np.float32) == least
