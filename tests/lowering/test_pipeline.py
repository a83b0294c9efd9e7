import functools
import operator
import shutil

import numpy as np
import pytest
import tvm
from references import DATATYPES, E2M5, name_of
from support import HOPPER, compile_elementwise, run_tir, tvm_device
from tvm import s_tir, te

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import cuda_sources

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs the CUDA toolkit")


def scheduled(dtype, target):
    x = te.placeholder((4,), dtype)
    schedule = s_tir.Schedule(te.create_prim_func([x, te.compute((4,), lambda i: x[i] * x[i] + x[i], "out")]))
    if target != "llvm":
        schedule.bind(schedule.get_loops(schedule.get_sblock("out"))[0], "threadIdx.x")
    return schedule.mod


@pytest.mark.parametrize("fmt", [fp8.get_format("e4m3"), E2M5], ids=name_of)
def test_the_named_pipeline_works_in_plain_tvm_compile(fmt, target):
    mod, dtype = scheduled(fp8.register(fmt), target), "uint8" if fmt == E2M5 else fmt.name
    where = tvm.target.Target.from_device(tvm_device(target)) if target == "cuda" else target
    executable = tvm.compile(mod, where, tir_pipeline="tvm_fp8")
    got = run_tir(executable, target, [fp8.encode([0, 1, -1, 0.5], fmt).view(dtype)], (4,), dtype)
    assert fp8.decode(got.view(np.uint8), fmt).tolist() == [0, 2, 0, 0.75]


@pytest.mark.parametrize("target", ["llvm", HOPPER], ids=str)
def test_a_program_with_no_small_floats_compiles_to_the_same_code(target):
    mod = scheduled("float32", target)
    ours, stock = (tvm.compile(mod, target, tir_pipeline=name).mod for name in ("tvm_fp8", "default"))
    assert ours.inspect_source() == stock.inspect_source() and cuda_sources(ours) == cuda_sources(stock)


def test_fp8_compile_leaves_such_a_program_to_tvm():
    mod = scheduled("float32", "llvm")
    ours, stock = (build(mod, "llvm").mod for build in (fp8.compile, tvm.compile))
    assert ours.inspect_source() == stock.inspect_source()


def test_a_small_float_that_no_tensor_holds_is_found():
    x = te.placeholder((2,), "float32")
    out = te.compute((2,), lambda i: x[i].astype("float8_e4m3fn").astype("float32"))
    executable = tvm.compile(te.create_prim_func([x, out]), "llvm", tir_pipeline="tvm_fp8")
    assert run_tir(executable, "llvm", [np.array([0, 17], "float32")], (2,), "float32").tolist() == [0, 16]


def test_plain_tvm_compile_is_unchanged():
    x = te.placeholder((1,), "float8_e4m3fn")
    stock = tvm.compile(te.create_prim_func([x, te.compute((1,), lambda i: x[i].astype("float32"))]), "llvm")
    stock_tvms_zero = 2**-7
    assert run_tir(stock, "llvm", [np.zeros(1, "float8_e4m3fn")], (1,), "float32") == stock_tvms_zero


@pytest.mark.parametrize("compiler", ["nvrtc", pytest.param("nvcc", marks=needs_nvcc)])
@pytest.mark.parametrize(("name", "arch"), [("e4m3", "sm_90a"), ("e5m2", "sm_80")])
def test_cuda_adds_with_cutlass(name, arch, compiler, monkeypatch):
    monkeypatch.setenv("TVM_CUDA_COMPILE_MODE", compiler)
    executable, _ = compile_elementwise(
        [operator.add], {"kind": "cuda", "arch": arch}, [fp8.register(name)] * 2, 64
    )
    (source,) = cuda_sources(executable.mod)
    assert f"cutlass::float_{name}_t" in source and "Float::bitcast(a) + Float::bitcast(b)" in source


def test_a_long_chain_is_not_copied_for_each_lane():
    def chain(x):
        return functools.reduce(lambda total, _: total * x, range(100), x)

    executable, _ = compile_elementwise([chain], HOPPER, ["float8_e4m3fn"], 256)
    assert 100 <= cuda_sources(executable.mod)[0].count("multiply_float8_e4m3fn(") <= 101


@pytest.mark.parametrize(("arch", "lanes"), [("sm_80", 16), ("sm_120", 1)])
def test_every_format_goes_through_the_cuda_compiler(arch, lanes):
    dtypes = [fp8.register(fmt) for fmt in DATATYPES]
    functions = [
        lambda x, dtype=dtype: (x.astype(dtype) + x.astype(dtype)).astype("float16") for dtype in dtypes
    ]
    executable, _ = compile_elementwise(functions, {"kind": "cuda", "arch": arch}, ["float32"], 64, lanes)
    assert cuda_sources(executable.mod)[0].count("__global__") >= len(dtypes)
