"""References and builders that several test files share."""

import functools
import itertools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from references import decoded
from safetensors.torch import load_file
from tvm import relax, s_tir, te, tirx

import tvm_fp8 as fp8
from tvm_fp8.compat import cuda_compiler
from tvm_fp8.lowering.datatypes import format_of
from tvm_fp8.lowering.pipeline import cuda_sources
from tvm_fp8.numerics.scaling import Encoding

FORMATS = ["float8_e4m3fn", "float8_e5m2"]
_BLOCKS = {"mx": (1, 32), "mx-up": (1, 32), "nvfp4": (1, 16), "nvfp4-joined": (1, 16)}
HOPPER = {"kind": "cuda", "arch": "sm_90a"}
# For the code that `python` runs. It gives a forked child's exit code, which is -SIGALRM if it hangs.
IN_A_CHILD = """
import os, signal
def in_a_child(check, seconds=20):
    if os.fork() == 0:
        signal.alarm(seconds)
        os._exit(0 if check() else 1)
    return os.waitstatus_to_exitcode(os.wait()[1])
"""

needs_hopper = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)
needs_sanitizer = pytest.mark.skipif(
    shutil.which("compute-sanitizer") is None, reason="needs the CUDA toolkit"
)

ACTIVATIONS = {
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
    "silu": torch.nn.functional.silu,
}


def encoding(name="e4m3", scaling="row", packed=False):
    return Encoding(fp8.get_format(name), scaling, packed)


def torch_quantize(x, name="float8_e4m3fn", scaling="row"):
    """The codes and scales that `quantize` must give, from PyTorch's own cast on the CPU."""
    dtype = getattr(torch, name)
    matrix = x.detach().cpu().float().reshape(-1, x.shape[-1])
    largest = matrix.abs().amax(1, keepdim=True) if scaling == "row" else matrix.abs().max().reshape(1, 1)
    limit = torch.full_like(largest, torch.finfo(dtype).max)
    scale = (largest / limit).clamp(min=2.0**-126)
    return (matrix / scale).clamp(-limit, limit).to(dtype).reshape(x.shape), scale


def fake_quantize(x, name="float8_e4m3fn", scaling="row"):
    data, scale = torch_quantize(x, name, scaling)
    return (data.float().reshape(-1, x.shape[-1]) * scale).reshape(x.shape)


def unscaled(values, device, name="float8_e4m3fn"):
    """A quantized tensor that holds exactly these values."""
    data = torch.as_tensor(values).float().to(getattr(torch, name)).to(device)
    return fp8.QuantizedTensor(data, torch.ones(len(data), 1, device=device), name)


def as_float64(x):
    if not isinstance(x, fp8.QuantizedTensor):
        return x.double()
    data = x.data
    if x.packed:
        data = torch.stack([data & 15, data >> 4], -1)
    if not data.is_floating_point():
        data = torch.tensor(decoded(data.cpu().numpy(), x.format), device=data.device)
    data, scale = data.double().reshape(-1, x.shape[-1]), x.scale.double()
    scale = scale if x.tensor_scale is None else scale * x.tensor_scale
    if isinstance(block := _BLOCKS.get(x.scaling, x.scaling), tuple):
        scale = scale.repeat_interleave(block[0], 0)[: len(data)]
        scale = scale.repeat_interleave(block[1], 1)[:, : x.shape[-1]]
    return (data * scale).reshape(x.shape)


def assert_linear(got, x, w, bias=None, fast=False, truncates=False, activation=None, residual=None):
    """Compares each element with float64, within what the accumulator and the output type can cost."""
    truncates |= got.is_cuda and isinstance(x, fp8.QuantizedTensor)  # Hopper's FP8 sums keep about 14 bits
    x, w = as_float64(x), as_float64(w)
    offset = 0 if bias is None else bias.double()
    expected, magnitudes = x @ w.T + offset, x.abs() @ w.abs().T + abs(offset)
    if activation:  # none has a slope above 1.13
        expected, magnitudes = ACTIVATIONS[activation](expected), 1.13 * magnitudes
    if residual is not None:
        expected, magnitudes = expected + residual, magnitudes + residual.abs() * 2**-4
    summing = (2**-8 if fast else 2**-10) if truncates else 2**-19
    rounding = torch.finfo(got.dtype)
    allowed = (
        magnitudes * summing + expected.abs() * rounding.eps * 0.51 + rounding.smallest_normal * rounding.eps
    )
    assert got.shape == expected.shape
    wrong = ~((got.double() - expected).abs() <= allowed)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} are wrong, first at {wrong.nonzero()[0].tolist()}"
    )


def assert_grouped(got, x, w, ends, bias=None):
    """Each group is a linear layer, and the rows after the last are zero."""
    truncates, x, w = got.is_cuda and isinstance(x, fp8.QuantizedTensor), as_float64(x), as_float64(w)
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if start < end:
            own = None if bias is None else bias[group]
            assert_linear(got[start:end], x[start:end], w[group], own, truncates=truncates)
    assert len(got) == len(x) and not got[end:].any()


def assert_same_floats(got, expected):
    """The same bits, the sign of zero included, with every NaN as good as another."""
    got, expected = (np.asarray(array).astype(np.float64) for array in (got, expected))
    np.testing.assert_array_equal(got, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(expected[numbers]))


def tensors_in(folder):
    return {key: each for path in folder.glob("*.safetensors") for key, each in load_file(path).items()}


def tvm_device(target):
    return tvm.cuda() if target == "cuda" else tvm.cpu()


def run_tir(executable, target, inputs, shape, dtype):
    out = tvm.runtime.empty(shape, dtype, tvm_device(target))
    executable(*(tvm.runtime.tensor(array, tvm_device(target)) for array in inputs), out)
    return out.numpy()


def compile_elementwise(functions, target, dtypes, size, lanes=1):
    """One output for each function of the inputs. With `lanes`, each loop is vectorized by hand."""
    inputs = [te.placeholder((size,), dtype) for dtype in dtypes]
    outputs = [
        te.compute((size,), lambda i: function(*(x[i].asobject() for x in inputs)), f"out{index}")  # noqa: B023
        for index, function in enumerate(functions)
    ]
    schedule = s_tir.Schedule(te.create_prim_func([*inputs, *outputs]))
    for index in range(len(outputs) if lanes > 1 else 0):
        outer, inner = schedule.split(
            schedule.get_loops(schedule.get_sblock(f"out{index}"))[0], [None, lanes]
        )
        schedule.vectorize(inner)
        if target != "llvm":
            schedule.bind(outer, "blockIdx.x")
    return fp8.compile(schedule.mod, target), [output.dtype for output in outputs]


def elementwise(functions, target, *inputs, lanes=1):
    """Each input is an array, or a format and its codes. Small floats come back as codes."""
    dtypes = [fp8.register(each[0]) if isinstance(each, tuple) else each.dtype.name for each in inputs]
    arrays = [each[1] if isinstance(each, tuple) else each for each in inputs]
    executable, types = compile_elementwise(functions, target, dtypes, len(arrays[0]), lanes)
    stored = [format_of(ty).storage if format_of(ty) else str(ty) for ty in types]
    outputs = [tvm.runtime.empty(arrays[0].shape, dtype, tvm_device(target)) for dtype in stored]
    executable(*(tvm.runtime.tensor(array, tvm_device(target)) for array in arrays), *outputs)
    return [output.numpy() for output in outputs]


def kernels_of(executable, arch, folder):
    """The machine code of each CUDA kernel, which must have no spills, local memory or lost products."""
    (source,) = cuda_sources(executable.mod)
    cubin = cuda_compiler.compile_cuda(source, arch)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", cubin.ptxas_report)) == {"0"}
    assert not re.search("warning|Performance Loss", cubin.ptxas_report), cubin.ptxas_report
    (folder / "kernels.cubin").write_bytes(cubin.code)
    tool = shutil.which("nvdisasm", path=cuda_compiler.include_folders()[0].parent / "bin") or "nvdisasm"
    listing = subprocess.run(
        [tool, "-c", folder / "kernels.cubin"], capture_output=True, text=True, check=True
    )
    # ptxas leaves this in the place of a group of wgmma instructions that it has dropped.
    assert "HGMMA.64x8x16.F16 RZ" not in listing.stdout
    return re.split(r"\.section\s+\.text\.", listing.stdout)[1:]


def blocks_per_sm(code, threads):
    """As far as the registers allow. ptxas reserves two, and a thread gets them eight at a time."""
    registers = max(map(int, re.findall(r"\bR(\d+)", code))) + 3
    return 65536 // (-(-registers // 8) * 8 * threads)


def sanitize(tool, script, *args):
    path = Path(__file__).parent / "schedules" / script
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", sys.executable, path, *args]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0 and "all exact" in result.stdout, (
        result.stdout[:3000] + result.stderr[-1000:]
    )


def thread_by_thread(func):
    """Compiles a GPU's schedule for the CPU, which is right for one whose threads share no memory."""

    def serial(loop):
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    return fp8.compile(tvm_ffi.structural_map(func, (tirx.For, serial)), "llvm")


def run_relax(executable, target, *inputs):
    main = relax.VirtualMachine(executable, tvm_device(target))["main"]
    return main(*(tvm.runtime.tensor(array, tvm_device(target)) for array in inputs)).numpy()


def relax_module(params, body):
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            output = builder.emit_output(body(*params))
        builder.emit_func_output(output)
    return builder.get()


def variable(name, shape, dtype="float32"):
    return relax.Var(name, relax.TensorType(shape, dtype))


def python(code, *args, without=()):
    """Runs a new interpreter, in which the packages `without` cannot be imported."""
    blocked = f"import sys; sys.modules.update(dict.fromkeys({list(without)!r}))\n"
    command = [sys.executable, "-X", "faulthandler", "-c", blocked + code, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
