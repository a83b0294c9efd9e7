import pytest
import tvm
from tvm.script import tirx as T
from tvm.target import Target

from tvm_fp8.lowering.pipeline import PIPELINE, build


@T.prim_func(s_tir=True)
def refused(x: T.Buffer((1,), "float8_e4m3fn")):
    x[0] = T.call_extern("float8_e4m3fn", "unknown", x[0])


def test_stock_tvm_lists_the_module_after_the_message():
    with pytest.raises(ValueError, match=rf"(?s)to float32\n\nError in pass: {PIPELINE}\n.*def refused"):
        tvm.compile(refused, "llvm", tir_pipeline=PIPELINE)


def test_ours_ends_with_the_message():
    with pytest.raises(ValueError, match=r"to float32$"):
        build(refused, Target("llvm"))
