import pytest
from references import E2M5, E5M6, name_of
from tvm import ir, tirx

import tvm_fp8 as fp8
from tvm_fp8.compat.custom_dtype_json import save_json


def test_stock_tvm_loses_the_width():
    assert ir.load_json(ir.save_json(tirx.Var("x", fp8.register(E2M5)))).ty.dtype.bits == 32


@pytest.mark.parametrize(("fmt", "bits"), [(E2M5, 8), (E5M6, 16), ("tf32", 32)], ids=name_of)
def test_we_keep_it(fmt, bits):
    variable = tirx.Var("x", fp8.register(fmt))
    loaded = ir.load_json(save_json(variable))
    assert loaded.ty.dtype == variable.ty.dtype and loaded.ty.dtype.bits == bits
