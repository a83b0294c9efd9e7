import pytest
import torch
from support import python
from tvm import te
from tvm.target import codegen

import tvm_fp8 as fp8
from tvm_fp8.compat import cuda_compiler
from tvm_fp8.lowering.pipeline import cuda_sources
from tvm_fp8.lowering.targets import resolve_target


def cast():
    x = te.placeholder((64,), "float32")
    return [x, te.compute((64,), lambda i: x[i].astype("float8_e4m3fn"))]


def test_a_bare_llvm_is_this_cpu_and_a_named_one_is_kept():
    assert resolve_target("llvm").attrs["mcpu"] == codegen.llvm_get_system_cpu()
    assert resolve_target({"kind": "llvm", "mcpu": "generic"}).attrs["mcpu"] == "generic"


def test_hopper_gets_the_architecture_that_has_wgmma():
    assert resolve_target({"kind": "cuda", "arch": "sm_90"}).attrs["arch"] == "sm_90a"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gpu!", "is not a target"),
        ("opencl", "not for 'opencl'"),
        ({"kind": "cuda", "arch": "sm_75"}, "sm_80"),
    ],
)
def test_other_targets_are_refused(name, message):
    with pytest.raises(ValueError, match=message):
        fp8.compile(cast(), name)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_gpu_is_named():
    with pytest.raises(RuntimeError, match=r"no NVIDIA GPU.*driver.*sm_90a"):
        fp8.compile(cast(), "cuda")


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a", "sm_120"])
def test_casts_go_through_the_cuda_compiler(arch):
    (source,) = cuda_sources(fp8.compile(cast(), {"kind": "cuda", "arch": arch}).mod)
    assert cuda_compiler.compile_cuda(source, arch).code.startswith(b"\x7fELF")


def test_invalid_cuda_is_reported_with_the_compilers_log():
    with pytest.raises(RuntimeError, match='"nonsense" is undefined'):
        cuda_compiler.compile_cuda("__global__ void f() { nonsense; }", "sm_90a")


def test_a_missing_extra_is_named():
    code = "from tvm_fp8.compat import cuda_compiler; cuda_compiler.compile_cuda('', 'sm_90a')"
    assert "pip install 'tvm-fp8[cuda]'" in python(code, without=["cuda", "torch"]).stderr
