"""Small ONNX models, written as text."""

import numpy as np
import onnx.parser
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import tvm_fp8 as fp8


def parse(inputs, outputs, body, opset=21, functions="", **constants):
    outputs = ", ".join(f"float[] {name}" for name in outputs.split())
    imports = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{imports} test ({inputs}) => ({outputs}) {{\n{body}\n}}\n{functions}")
    for output in model.graph.output:
        output.ClearField("type")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    return model


def compiled(model, target="llvm", check=False):
    return fp8.compile_model(model, target=target, progress=False, check=check)


def draw(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_same(got, expected, name=""):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), name
    if "float" in got.dtype.name:
        tolerance = 1e-5 if got.dtype.itemsize > 2 else 2**-8
        np.testing.assert_allclose(
            got.astype(float), expected.astype(float), tolerance, tolerance, err_msg=name
        )
    else:
        np.testing.assert_array_equal(got, expected, name)


def assert_agrees(model, *calls, target="llvm"):
    """With ONNX's reference evaluator, on each of these dicts of inputs."""
    ours, reference = compiled(model, target), ReferenceEvaluator(model)
    for inputs in calls:
        for (name, got), expected in zip(
            ours.run(**inputs).items(), reference.run(None, inputs), strict=True
        ):
            assert_same(got, np.asarray(expected), name)
