import tvm_ffi
from support import python

from tvm_fp8.compat import cuda_compiler

DIVIDE = 'extern "C" __global__ void divide(float* x) { x[0] /= x[1]; }'

# Runs TVM's own callback up to the point where it calls NVRTC, and prints the options that it passes.
STOCK_OPTIONS = """
import os, tvm, tvm_ffi
from cuda.bindings import nvrtc
os.environ.pop("TVM_CUDA_COMPILE_MODE", None)
os.environ["CUDA_PATH"] = sys.argv[1]
def show(program, count, options):
    print(b" ".join(options).decode(), flush=True)
    os._exit(0)
nvrtc.nvrtcCompileProgram = show
with tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}):
    tvm_ffi.get_global_func("tvm_callback_cuda_compile")(sys.argv[2])
"""


def test_stock_tvm_uses_fast_math_and_lacks_the_path_to_cutlass():
    result = python(STOCK_OPTIONS, cuda_compiler.include_folders()[0].parent, DIVIDE, without=["torch"])
    assert "use_fast_math" in result.stdout and "cutlass" not in result.stdout, result.stderr


def test_marked_source_finds_cutlass():
    source = f"{cuda_compiler.MARKER}sm_90a\n#include <cutlass/float8.h>\n{DIVIDE}"
    assert bytes(tvm_ffi.get_global_func("tvm_callback_cuda_compile")(source)).startswith(b"\x7fELF")


def test_other_source_is_left_to_tvm(monkeypatch):
    monkeypatch.setattr(cuda_compiler, "_compiler_before", lambda source: bytearray(b"theirs"))
    assert tvm_ffi.get_global_func("tvm_callback_cuda_compile")(DIVIDE) == b"theirs"
