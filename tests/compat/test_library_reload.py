import ctypes

import pytest
import tvm
from tvm.script import tirx as T

from tvm_fp8.compat.library_reload import load_once


@T.prim_func(s_tir=True)
def launch():
    T.call_packed("a_kernel")


@pytest.fixture
def library(tmp_path):
    path = tmp_path / f"{tmp_path.name}.so"
    tvm.compile(launch, "llvm").export_library(str(path))
    return path


def context_of(path):
    """The module through which the library's code finds its kernels."""
    return ctypes.c_void_p.in_dll(ctypes.CDLL(path), "__tvm_ffi__library_ctx").value


def test_stock_tvm_points_a_loaded_library_at_the_newest_module(library):
    loads = [(tvm.runtime.load_module(str(library)), context_of(library)) for _ in range(2)]
    assert loads[0][1] != loads[1][1]


def test_we_load_it_once(library):
    loads = [(load_once(library), context_of(library)) for _ in range(2)]
    assert loads[0][0].same_as(loads[1][0]) and loads[0][1] == loads[1][1]
