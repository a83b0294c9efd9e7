import re

import pytest
import tvm
from tvm import te

from tvm_fp8.compat.narrow_indices import check_elements, may_overflow


def copy(dtype):
    x = te.placeholder((te.var("m", dtype), te.var("n", dtype)), "uint8", "x")
    return te.create_prim_func([x, te.compute(x.shape, lambda i, j: x[i, j], "out")])


def test_stock_tvm_computes_an_offset_in_int32():
    code = tvm.compile(copy("int32"), "c").mod.inspect_source()
    assert re.search(r"int32_t \w+ = \(\(i \* n\) \+ j\);", code)


def test_we_refuse_the_first_size_that_would_wrap_around():
    func = copy("int32")
    m, n = func.params[0].shape
    check_elements(may_overflow(func), {m: 1, n: 2**31 - 1})
    with pytest.raises(ValueError, match="declare its sizes as int64"):
        check_elements(may_overflow(func), {m: 2**15, n: 2**16})
    assert may_overflow(copy("int64")) == []
