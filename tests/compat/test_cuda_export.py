import pytest
import torch
from support import HOPPER
from tvm import te
from tvm.target import Target

import tvm_fp8 as fp8
from tvm_fp8.compat.cuda_compiler import compile_cuda
from tvm_fp8.compat.cuda_export import export_with_machine_code
from tvm_fp8.compat.cuda_without_driver import cuda_sources


@pytest.fixture(scope="module")
def module():
    x = te.placeholder((64,))
    return fp8.compile([x, te.compute((64,), lambda i: x[i] + x[i])], HOPPER).mod


def holds_machine_code(path, module):
    return compile_cuda(cuda_sources(module)[0], "sm_90a").code in path.read_bytes()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_stock_tvm_exports_only_source(module, tmp_path):
    module.export_library(str(path := tmp_path / "stock.so"))
    assert b"__global__" in path.read_bytes() and not holds_machine_code(path, module)


def test_we_export_machine_code(module, tmp_path):
    export_with_machine_code(module, Target(HOPPER), str(path := tmp_path / "ours.so"))
    assert holds_machine_code(path, module)
