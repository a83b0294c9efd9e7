"""Runs ONNX's own node tests, and prints the outcome of each as JSON.

python tests/importers/onnx/node_tests.py all          # or "quick", "few", or a regular expression
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import random
import re
import signal
import traceback
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import tvm_fp8 as fp8
from tvm_fp8.importers.onnx.converters import TABLE
from tvm_fp8.model import saved

# These must all be right.
REQUIRED = re.compile(r"test_(gemm|(cast|castlike|quantizelinear|dequantizelinear)_.*(FLOAT8|e4m3|e5m2))")
_REFUSAL = re.compile(r"cannot import the (\S+ node|input|output) |the \S+ node .* is invalid: ")
_REFUSAL_OF_A_CALL = re.compile("^the Dropout node .* needs training_mode|but the model holds only where")
_SETTING = re.compile("^(axes|scales|roi)$|threshold")
_CPU_ONLY = "NonMaxSuppression", "Unique"
_SECONDS_FOR_A_CASE = 300


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    form: str
    model: onnx.ModelProto
    inputs: dict
    outputs: list
    rtol: float
    atol: float

    @property
    def op(self):
        return self.model.graph.node[0].op_type

    def with_initializers(self, form, names):
        model = onnx.ModelProto.FromString(self.model.SerializeToString())
        model.graph.initializer.extend(numpy_helper.from_array(self.inputs[name], name) for name in names)
        inputs = {name: value for name, value in self.inputs.items() if name not in names}
        return dataclasses.replace(self, form=form, model=model, inputs=inputs)


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _forms(case):
    """As given; with shapes, axes and scalars as initializers, as exporters write them; with free sizes
    too; and with every input an initializer, so that the importer itself computes the result."""
    yield case
    if "expanded" in case.name or not all(isinstance(each, np.ndarray) for each in case.inputs.values()):
        return
    settings = [
        name
        for index, (name, value) in enumerate(case.inputs.items())
        if (index or case.op in ("ConstantOfShape", "Range") or case.op.endswith("Window"))
        and (value.ndim == 0 or (value.ndim == 1 and (value.dtype == "int64" or _SETTING.search(name))))
    ]
    if settings:
        yield case.with_initializers("initializers", settings)
    free = case.with_initializers("free sizes", settings)
    sizes = [size for each in free.model.graph.input[:1] for size in each.type.tensor_type.shape.dim]
    for axis, size in enumerate(sizes):
        size.dim_param = f"axis{axis}" if size.dim_value > 1 else size.dim_param
        if not size.dim_param:
            size.dim_value = next(iter(case.inputs.values())).shape[axis]
    if any(size.dim_param for size in sizes) and next(iter(case.inputs)) in free.inputs:
        yield free
    if len(settings) < len(case.inputs) and case.op not in ("MatMul", "Gemm"):  # those would be quantized
        yield case.with_initializers("constants", list(case.inputs))


@functools.cache
def all_cases():
    cases = []
    for test in collect_testcases():
        inputs, outputs = ([_array(each) for each in part] for part in test.data_sets[0])
        named = {each.name: value for each, value in zip(test.model.graph.input, inputs, strict=False)}
        cases += _forms(Case(test.name, "given", test.model, named, outputs, test.rtol, test.atol))
    return cases


def chosen(cases, which):
    """The quick part has what is required, and a case of each operator, in a form that exporters write."""
    if which not in ("quick", "few"):
        return [case for case in cases if which == "all" or re.search(which, f"{case.name} {case.form}")]
    cases = [case for case in cases if "expanded" not in case.name and case.op in TABLE]
    required = [case for case in cases if REQUIRED.match(case.name) and case.form == "given"]
    rng, drawn = random.Random(0), {}
    for case in cases:  # a later form takes the place of the one before
        if case.form in ("given", "initializers") or (case.form == "free sizes" and rng.random() < 0.25):
            drawn[case.name] = case
    drawn = list(drawn.values())
    rng.shuffle(drawn)
    by_operator = {case.op: case for case in drawn if not REQUIRED.match(case.name)}
    picked = required + list(by_operator.values())
    return (
        picked if which == "quick" else rng.sample([case for case in picked if case.op not in _CPU_ONLY], 24)
    )


def _difference(case, got):
    for (name, array), expected in zip(got.items(), case.outputs, strict=True):
        if expected.dtype.name.startswith("float4"):
            expected = expected.astype("float32")
        if (array.dtype, array.shape) != (expected.dtype, expected.shape):
            return f"{name} is {array.dtype} {array.shape}, not {expected.dtype} {expected.shape}"
        is_exact = "float" not in array.dtype.name or array.dtype.itemsize == 1
        # ONNX's own runner allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if array.dtype.name == "bfloat16" else case.rtol
        if "float" in array.dtype.name:
            array, expected = array.astype("float64"), expected.astype("float64")
            is_close = np.isclose(
                array, expected, *((0, 0) if is_exact else (rtol, case.atol)), equal_nan=True
            )
        else:
            is_close = array == expected
        if not is_close.all():
            return f"{name} has {array[~is_close][:4]}, not {expected[~is_close][:4]}"
    assert list(got) == [each.name for each in case.model.graph.output]
    return ""


def _is_as_written(case, got):
    """An expanded test expects its operator's result, which even ONNX's evaluator may not get from it."""
    if "expanded" not in case.name:
        return False
    evaluated = dataclasses.replace(case, outputs=ReferenceEvaluator(case.model).run(None, case.inputs))
    return not _difference(evaluated, got)


def _is_closer(case, got):
    """Some tests expect the rounding of each step in 16 bits. We may be no further from float64 than that."""
    if not all(each.dtype.name in ("float16", "bfloat16") for each in case.outputs):
        return False
    original = next(each for each in all_cases() if each.name == case.name.partition("_expanded")[0])
    wide = {
        name: x.astype("float64") if "float" in x.dtype.name else x for name, x in original.inputs.items()
    }
    for ours, theirs, exact in zip(
        got.values(), case.outputs, ReferenceEvaluator(original.model).run(None, wide), strict=True
    ):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return False
        if not np.abs(ours.astype("float64") - exact).max() <= np.abs(theirs.astype("float64") - exact).max():
            return False
    return True


def verdict(case, target, check):
    try:
        model = fp8.compile_model(case.model, target=target, progress=False, check=check)
        saved._check_graph(model._program.graph)
        if not model._runs_here:
            return "compiled", ""
        problem = _difference(case, got := model.run(**case.inputs))
        if problem and _is_as_written(case, got):
            return "as written", problem
        if problem and _is_closer(case, got):
            return "closer", problem
    except Exception as error:
        is_refusal = isinstance(error, NotImplementedError | ValueError) and _REFUSAL.match(str(error))
        if is_refusal or _REFUSAL_OF_A_CALL.search(str(error)):
            return "refused", str(error)
        return "error", "".join(traceback.format_exception(error, limit=-4))[-1500:]
    return ("wrong", problem) if problem else ("right", "")


def _report(case, outcome, detail):
    line = {"name": case.name, "form": case.form, "op": case.op, "outcome": outcome, "detail": detail}
    print(json.dumps(line), flush=True)


def _work(cases, done, target, check):
    for case in cases:
        signal.alarm(_SECONDS_FOR_A_CASE)
        _report(case, *verdict(case, target, check))
        done.value += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--check", action="store_true", help="run the import check too")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = chosen(all_cases(), options.which)
    context = multiprocessing.get_context("spawn" if options.target == "cuda" else "fork")  # CUDA cannot fork
    done = context.RawValue("i", 0)
    while done.value < len(cases):  # a crash ends only the worker
        part = cases[done.value : done.value + 500]
        worker = context.Process(target=_work, args=(part, done, options.target, options.check))
        worker.start()
        worker.join()
        if worker.exitcode:
            _report(cases[done.value], "crash", f"exit code {worker.exitcode}")
            done.value += 1


if __name__ == "__main__":
    main()
