import numpy as np
import pytest
import tvm
from support import HOPPER, relax_module, run_relax, variable
from tvm import relax, tirx
from tvm.relax import op as R
from tvm.relax.backend.pattern_registry import get_patterns_with_prefix

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import cuda_sources

RANDOM = np.random.default_rng(0)
X, W = (RANDOM.standard_normal(shape, np.float32) for shape in ((64, 64), (64, 64)))
CODES = RANDOM.integers(-4, 5, (64, 64)).astype("float8_e4m3fn")


def quantized():
    x = variable("x", (tirx.Var("m", "int64"), 64))
    return fp8.quantize_module(relax_module([x], lambda x: R.nn.relu(R.linear(x, relax.const(W)))))[0]


def partitioned(bind_constants=False):
    patterns = get_patterns_with_prefix("tvm_fp8")
    return relax.transform.FuseOpsByPattern(patterns, bind_constants, annotate_codegen=True)(quantized())


def test_a_users_own_pipeline_gets_the_same_kernels(target, tmp_path):
    mod = relax.transform.RunCodegen({"tvm_fp8": {"target": target}})(partitioned())
    tvm.compile(mod, target).export_library(tmp_path / "model.so")
    got = run_relax(tvm.runtime.load_module(str(tmp_path / "model.so")), target, X)
    np.testing.assert_array_equal(got, run_relax(fp8.compile(quantized(), target), target, X))


def test_the_code_generator_takes_the_current_target():
    with tvm.target.Target(HOPPER):
        (library,) = relax.transform.RunCodegen()(partitioned()).attrs["external_mods"]
    assert "wgmma.mma_async" in cuda_sources(library)[0]


def test_mistakes_in_a_pipeline_are_named():
    with pytest.raises(ValueError, match="needs a target"):
        relax.transform.RunCodegen()(partitioned())
    with pytest.raises(ValueError, match="bind_constants=False"):
        relax.transform.RunCodegen({"tvm_fp8": {"target": "llvm"}})(partitioned(bind_constants=True))


def product(x):
    return R.matmul(x, R.permute_dims(relax.const(CODES)), out_dtype="float32")


@pytest.mark.parametrize(
    ("scale_shape", "bias_shape"), [((64,), (64, 1)), ((64,), (64, 64)), ((64, 1), (64,)), ((64,), ())]
)
def test_factors_that_broadcast_another_way_are_not_taken_for_a_scale_or_a_bias(scale_shape, bias_shape):
    scale, bias = (RANDOM.standard_normal(shape).astype(np.float32) for shape in (scale_shape, bias_shape))
    mod = relax_module(
        [variable("x", (64, 64))], lambda x: product(x) * relax.const(scale) + relax.const(bias)
    )
    expected = X @ CODES.astype(np.float32).T * scale + bias
    np.testing.assert_allclose(run_relax(fp8.compile(mod, "llvm"), "llvm", X), expected, atol=1e-3)


def test_a_product_that_is_also_used_elsewhere_is_still_right():
    builder, x, two = relax.BlockBuilder(), variable("x", (64, 64)), np.full(64, 2, np.float32)
    with builder.function("main", [x]):
        with builder.dataflow():
            y = builder.emit(product(x))
            output = builder.emit_output(y * relax.const(two) - y)
        builder.emit_func_output(output)
    got = run_relax(fp8.compile(builder.get(), "llvm"), "llvm", X)
    np.testing.assert_allclose(got, X @ CODES.astype(np.float32).T, atol=1e-3)


def test_a_quantization_with_another_range_is_not_taken_for_ours():
    def body(x):
        scale = R.maximum(R.max(R.abs(x), -1, keepdims=True) / relax.const(224.0), relax.const(2.0**-126))
        return R.astype(x / scale, "float8_e4m3fn")

    got = run_relax(fp8.compile(relax_module([variable("x", (64, 64))], body), "llvm"), "llvm", X)
    assert (np.abs(got.astype(np.float32)).max(1) == 224).all()
