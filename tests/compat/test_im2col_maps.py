import ctypes.util

import pytest
import torch
import tvm
import tvm_ffi
from tvm import tirx
from tvm.script import tirx as T

from tvm_fp8.intrinsics import tma
from tvm_fp8.schedules.core.tensors import parameter
from tvm_fp8.schedules.core.variant import function


def test_stock_tvm_encodes_no_im2col_map():
    assert not [
        name for name in tvm_ffi.registry.list_global_func_names() if "tensormapencodeim2col" in name.lower()
    ]


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="needs a machine with no driver")
@pytest.mark.parametrize("is_exported", [False, True])
def test_with_no_driver_a_library_loads_and_its_call_is_an_error(is_exported, tmp_path):
    x = parameter((2, 9, 64), "float16", "x")
    body = function(lambda: T.evaluate(tma.im2col_map(x, (64, 9, 2), ([-1], [-1]), [1], 128))).body
    library = tvm.compile(tirx.PrimFunc([x], body).with_attr("global_symbol", "main"), "llvm")
    if is_exported:
        library.export_library(str(tmp_path / "library.so"))
        library = tvm.runtime.load_module(str(tmp_path / "library.so"))
    with pytest.raises(RuntimeError, match="could not encode the tensor map"):
        library["main"](torch.zeros(2, 9, 64).half())
