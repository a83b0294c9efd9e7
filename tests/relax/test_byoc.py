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
WEIGHT_ONLY = fp8.Recipe(activations=None)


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


def test_static_scales_never_meet_a_stock_cast():
    plain = relax_module([variable("x", X.shape)], lambda x: R.linear(x, relax.const(W)))
    mod = fp8.quantize_module(plain, "static", calibration=X)[0]
    mod = relax.transform.FuseOpsByPattern(get_patterns_with_prefix("tvm_fp8"), False, True)(mod)
    with pytest.raises(ValueError, match="unless its scales are static"):
        tvm.compile(relax.transform.RunCodegen({"tvm_fp8": {"target": "llvm"}})(mod), "llvm")


def test_the_code_generator_takes_the_current_target():
    with tvm.target.Target(HOPPER):
        (library,) = relax.transform.RunCodegen()(partitioned()).attrs["external_mods"]
    assert "wgmma.mma_async" in cuda_sources(library)[0]


def test_mistakes_in_a_pipeline_are_named():
    with pytest.raises(ValueError, match="needs a target"):
        relax.transform.RunCodegen()(partitioned())
    with pytest.raises(ValueError, match="bind_constants=False"):
        relax.transform.RunCodegen({"tvm_fp8": {"target": "llvm"}})(partitioned(bind_constants=True))


@pytest.mark.parametrize("bias_shape", [(64, 1), (64, 64), ()])
def test_a_term_that_broadcasts_another_way_is_not_taken_for_a_bias(bias_shape):
    bias = RANDOM.standard_normal(bias_shape).astype(np.float32)
    mod = relax_module([variable("x", (64, 64))], lambda x: R.linear(x, relax.const(W)) + relax.const(bias))
    got = run_relax(fp8.compile(fp8.quantize_module(mod, WEIGHT_ONLY)[0], "llvm"), "llvm", X)
    np.testing.assert_allclose(got, X @ fp8.quantize(W).dequantize().T + bias, atol=1e-4)


def test_a_product_that_is_also_used_elsewhere_is_still_right():
    def body(x):
        y = relax.BlockBuilder.current().emit(R.linear(x, relax.const(W)))
        return (y + relax.const(W[0])) - y

    mod = fp8.quantize_module(relax_module([variable("x", (64, 64))], body), WEIGHT_ONLY)[0]
    np.testing.assert_allclose(run_relax(fp8.compile(mod, "llvm"), "llvm", X), W[[0] * 64], atol=1e-4)
