import numpy as np
import pytest
import torch
from support import HOPPER, python, relax_module, run_relax, run_tir, variable
from tvm import relax, te, tirx
from tvm.relax import op as R
from tvm.script import tirx as T

import tvm_fp8 as fp8

RANDOM = np.random.default_rng(0)


def test_a_te_matmul_on_fp8_is_scheduled_and_exact(target):
    a, b = (te.placeholder(shape, "float8_e4m3fn") for shape in ((37, 50), (50, 512)))
    k = te.reduce_axis((0, 50))
    c = te.compute((37, 512), lambda i, j: te.sum(a[i, k].astype("float32") * b[k, j].astype("float32"), k))
    executable = fp8.compile([a, b, c], target)
    x, y = (RANDOM.integers(-8, 9, shape) for shape in ((37, 50), (50, 512)))
    got = run_tir(
        executable, target, [x.astype("float8_e4m3fn"), y.astype("float8_e4m3fn")], (37, 512), "float32"
    )
    np.testing.assert_array_equal(got, x @ y)
    expected = {"llvm": ("cpu_panels", "cpu_strips"), "cuda": "mma_register 64x64x64, 4 stages"}[target]
    assert fp8.explain(executable)[0].schedule.startswith(expected)


def test_a_loop_that_carries_a_value_is_not_made_parallel():
    @T.prim_func(s_tir=True)
    def running_sum(x: T.Buffer((4096,), "float8_e4m3fn"), out: T.Buffer((4097,), "float32")):
        out[0] = T.float32(0)
        for i in range(4096):
            out[i + 1] = out[i] + T.Cast("float32", x[i])

    got = run_tir(
        fp8.compile(running_sum, "llvm"), "llvm", [np.ones(4096, "float8_e4m3fn")], (4097,), "float32"
    )
    np.testing.assert_array_equal(got, np.arange(4097))


def attention():
    def body(x):
        y = R.nn.layer_norm(
            x, relax.const(np.ones(64, np.float32)), relax.const(np.zeros(64, np.float32)), -1
        )
        return R.nn.gelu(R.matmul(R.nn.softmax(R.matmul(y, R.permute_dims(x, (0, 2, 1)))), x))

    return relax_module([variable("x", (tirx.Var("b", "int64"), tirx.Var("n", "int64"), 64))], body)


def test_operators_that_are_not_quantized_get_schedules(target):
    executable = fp8.compile(attention(), target)
    assert "none" not in {choice.schedule for choice in fp8.explain(executable)}
    for shape in [(1, 1, 64), (3, 77, 64)]:
        x = torch.randn(shape) / 4
        expected = torch.nn.functional.gelu((torch.nn.functional.layer_norm(x, [64]) @ x.mT).softmax(-1) @ x)
        np.testing.assert_allclose(run_relax(executable, target, x.numpy()), expected, atol=1e-4)


def test_those_operators_go_through_the_cuda_compiler():
    choices = fp8.explain(fp8.compile(attention(), HOPPER))
    assert sorted(each.schedule.split()[0] for each in choices) == ["cuda_quantize_rows,"] + ["dlight"] * 4


@pytest.mark.gpu
def test_a_layer_left_in_float16_keeps_its_tensor_cores():
    x, w = (RANDOM.integers(-4, 5, (rows, 256)).astype(np.float16) for rows in (200, 128))
    params = [variable("x", (tirx.Var("m", "int64"), 256), "float16"), variable("w", w.shape, "float16")]
    executable = fp8.compile(relax_module(params, lambda x, w: R.linear(x, w, out_dtype="float32")), "cuda")
    assert {choice.instruction.split(".")[0] for choice in fp8.explain(executable)} in ({"wgmma"}, {"wmma"})
    np.testing.assert_array_equal(run_relax(executable, "cuda", x, w), x.astype(np.float32) @ w.T)


def test_tvms_intrinsics_are_parsed_without_its_slow_search_of_the_stack():
    code = f"""
import inspect, tvm_fp8 as fp8
from tvm import te
inspect.stack = None
a, b, k = *(te.placeholder((128, 128), "float16") for _ in "ab"), te.reduce_axis((0, 128))
c = te.compute((128, 128), lambda i, j: te.sum(a[i, k].astype("float32") * b[j, k].astype("float32"), k))
print(fp8.explain(fp8.compile([a, b, c], {HOPPER}))[0].instruction)
"""
    result = python(code, without=["torch"])
    assert (result.stdout, result.stderr) == ("wmma\n", "")


def test_fp8_constants_are_not_folded_by_stock_tvm():
    zeros = relax.const(np.zeros(4, "float8_e4m3fn"))
    mod = relax_module([variable("x", (4,))], lambda x: x + R.astype(zeros, "float32"))
    assert not run_relax(fp8.compile(mod, "llvm"), "llvm", np.zeros(4, np.float32)).any()


def test_other_things_are_refused():
    with pytest.raises(TypeError, match="takes a PrimFunc, an IRModule"):
        fp8.compile("model.onnx")
    with pytest.raises(TypeError, match="explain takes"):
        fp8.explain("linear")


def test_importing_needs_no_extra_and_exits_cleanly():
    result = python("import tvm_fp8", without=["torch", "transformers", "xgboost", "cuda"])
    assert (result.returncode, result.stderr) == (0, "")


def test_an_ffi_that_crashes_tvm_is_refused_with_the_fix():
    code = """
import importlib.metadata as metadata
installed = metadata.version
metadata.version = lambda name: "0.1.16" if name == "apache-tvm-ffi" else installed(name)
import tvm_fp8
"""
    message = python(code).stderr
    assert "not 0.1.16" in message and "pip install" in message and "<0.1.15" in message
