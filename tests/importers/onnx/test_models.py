"""Quantizing ONNX models, and reading those that hold FP8 layers, against ONNX's reference evaluator."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import tvm_fp8 as fp8

K, N = 64, 48
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


def node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs.split(), [output], f"/{output}", **attributes)


def model_of(nodes, constants, inputs=None, opset=21):
    inputs = inputs or {"x": (TensorProto.FLOAT, ["rows; f()", K])}
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, *kind) for name, kind in inputs.items()],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def draw(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def scales(*shape):
    return np.random.default_rng(0).uniform(0.01, 0.1, shape).astype("float32")


def through_fp8(value, name, **attributes):
    return [
        node("QuantizeLinear", f"{value} {name}_scale {name}_zero", f"{name}_codes", **attributes),
        node("DequantizeLinear", f"{name}_codes {name}_scale {name}_zero", name, **attributes),
    ]


STATIC = {"a_scale": np.float32(0.004), "a_zero": np.zeros((), E4M3)}  # the largest inputs saturate
CASES = {
    "static, by channel": (
        [
            *through_fp8("x", "a"),
            node("DequantizeLinear", "codes scale", "w", axis=0),
            node("Gemm", "a w bias", "y", transB=1),
        ],
        STATIC | {"codes": draw(N, K, dtype=E4M3), "scale": scales(N), "bias": draw(N)},
        "e4m3 by tensor x e4m3 by row",
    ),
    "a float weight, transposed, in mixed formats": (
        [
            *through_fp8("x", "a"),
            *through_fp8("wide", "w"),
            node("Transpose", "w", "t"),
            node("MatMul", "a t", "y"),
        ],
        STATIC | {"wide": draw(N, K), "w_scale": np.float32(0.01), "w_zero": np.zeros((), E5M2)},
        "e4m3 by tensor x e5m2 by tensor",
    ),
    "ragged blocks, after an input that has a scale for each column": (
        [
            *through_fp8("x", "a", axis=1),
            node("DequantizeLinear", "codes scale", "w", axis=0, block_size=48),
            node("MatMul", "a w", "y"),
        ],
        {
            "a_scale": scales(K),
            "a_zero": np.zeros(K, "float8_e4m3fnuz"),
            "codes": draw(K, N, dtype=E4M3),
            "scale": scales(2, N),
        },
        "float32 x e4m3 by 1x48",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_quantized_models_agree_with_the_reference_and_use_our_kernels(case, target):
    nodes, constants, kernel = CASES[case]
    model = fp8.compile_model(
        proto := model_of(nodes, constants), target=target, dtype="float32", progress=False
    )
    assert any(f"linear N={N} K={K}, {kernel}" in choice.kernel for choice in fp8.explain(model))
    assert [(layer.name, layer.quantized) for layer in model.report.layers] == [("/y", True)]
    for rows in (1, 70):
        (expected,) = ReferenceEvaluator(proto).run(None, {"x": draw(rows, K)})
        allowed = np.abs(expected).mean() * (2**-8 if target == "cuda" else 2**-16)
        np.testing.assert_allclose(model(draw(rows, K)), expected, atol=allowed, rtol=2**-16)
    with pytest.raises(ValueError, match="quantized already"):
        fp8.compile_model(proto, "rowwise", progress=False)


def test_float16_with_blocks_in_the_input_too():
    nodes = [
        node("Cast", "x", "half", to=TensorProto.FLOAT16),
        *through_fp8("half", "a", axis=1, block_size=48),
        node("DequantizeLinear", "codes scale", "w"),
        node("MatMul", "a w", "product"),
        node("Cast", "product", "y", to=TensorProto.FLOAT),
    ]
    constants = {"a_scale": np.float16([[0.25, 2**-8]] * 3), "a_zero": np.zeros((3, 2), E4M3)}
    constants |= {"codes": draw(K, N, dtype=E4M3), "scale": np.float16(0.5)}
    proto = model_of(nodes, constants, {"x": (TensorProto.FLOAT, [3, K])})
    (expected,) = ReferenceEvaluator(proto).run(None, {"x": draw(3, K)})
    got = fp8.compile_model(proto, target="llvm", progress=False)(draw(3, K))
    np.testing.assert_allclose(got, expected, rtol=2**-10, atol=1e-4)


def test_a_plain_model_is_calibrated_quantized_and_saved(target, tmp_path):
    nodes = [
        node("Shape", "ids", "shape"),
        node("Gather", "shape one", "length"),
        node("Unsqueeze", "length zero", "end"),
        node("Slice", "positions zero end zero", "used"),
        node("Gather", "table ids", "words"),
        node("Add", "words used", "sum"),
        node("MatMul", 'sum w");f(', "y"),
    ]
    constants = {"table": draw(20, K), "positions": draw(9, K), 'w");f(': draw(K, N), "one": 1, "zero": [0]}
    onnx.save(
        model_of(nodes, constants, {"ids": (TensorProto.INT64, ["batch", "length"])}), tmp_path / "a.onnx"
    )
    with pytest.raises(ValueError, match="need calibration data, for the inputs of /y"):
        fp8.compile_model(tmp_path / "a.onnx", "static", progress=False)
    ids = np.arange(18).reshape(2, 9)
    model = fp8.compile_model(
        tmp_path / "a.onnx", "static", target, calibration=[ids[:1], ids[1:]], progress=False
    )
    assert model.report.quality["passages"] == 2 and 0.998 < model.report.quality["cosine_min"] < 1

    def rounded(x):
        scale = np.abs(x).max() / np.float32(448)
        return (x / scale).astype(E4M3).astype(float) * scale

    model.save(tmp_path / "saved")
    loaded = fp8.load_model(tmp_path / "saved", target)
    expected = rounded(constants["table"][ids] + constants["positions"]) @ rounded(draw(K, N))
    np.testing.assert_allclose(loaded(ids=ids), expected, atol=0.03 if target == "cuda" else 1e-4)
    assert loaded.report == model.report
    for bad, message in (([[20]], "knows only 0 to 19"), ([[0] * 10], "length of 10, but .* at most 9")):
        with pytest.raises(ValueError, match=message):
            loaded(bad)


WEIGHT = [node("DequantizeLinear", "codes scale zero", "w"), node("MatMul", "x w", "y")]
GOOD = {"codes": draw(K, N, dtype=E4M3), "scale": np.float32(1), "zero": np.zeros((), E4M3)}


@pytest.mark.parametrize(
    ("nodes", "constants", "error", "message"),
    [
        (
            WEIGHT,
            GOOD | {"scale": scales(5)},
            ValueError,
            r"'/w' .* for each of \(48\) .* not the shape \(5\)",
        ),
        (WEIGHT, GOOD | {"zero": np.ones((), E4M3)}, ValueError, "zero point of 0 for FP8"),
        (WEIGHT, GOOD | {"codes": np.full((K, N), np.nan, E4M3)}, ValueError, "codes .* holds NaN"),
        (WEIGHT[1:], {"w": np.full((K, N), np.nan, "float32")}, ValueError, "weight of /y holds NaN"),
    ],
)
def test_what_cannot_be_imported_is_named(nodes, constants, error, message):
    with pytest.raises(error, match=message):
        fp8.compile_model(model_of(nodes, constants), progress=False)


@pytest.mark.parametrize("size", [0, 1000])
def test_a_file_that_is_cut_short_is_named(size, tmp_path):
    (tmp_path / "a.onnx").write_bytes(model_of(WEIGHT, GOOD).SerializeToString()[:size])
    with pytest.raises(ValueError, match=r"a\.onnx is .* no ONNX model"):
        fp8.compile_model(tmp_path / "a.onnx", progress=False)
