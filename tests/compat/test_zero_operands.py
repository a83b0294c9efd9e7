import numpy as np
import pytest
from support import assert_same_floats, run_tir
from tvm import te, tirx

import tvm_fp8 as fp8

VALUES = np.float32([np.nan, np.inf, -2, 0, 3])


def test_stock_tvm_folds_a_product_with_zero():
    assert isinstance(te.placeholder((1,), "float32")[0] * 0.0, tirx.FloatImm)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    "function", [lambda x: x * 0, lambda x: 0 * x, lambda x: x * -0.0, lambda x: 0.0 / x], ids=range(4)
)
def test_a_small_float_keeps_its_nan(function, target):
    x = te.placeholder(VALUES.shape, "float8_e5m2")
    out = te.compute(x.shape, lambda i: function(x[i]).astype("float32"))
    got = run_tir(
        fp8.compile([x, out], target), target, [VALUES.astype("float8_e5m2")], VALUES.shape, "float32"
    )
    assert_same_floats(got, function(VALUES))
