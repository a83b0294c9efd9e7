"""What both importers build on: checks inside the graph, and guards on sizes."""

import json

import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op as R

import tvm_fp8 as fp8
from tvm_fp8.importers.checks import Checks
from tvm_fp8.importers.signature import Input, Signature
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.model.model import Model
from tvm_fp8.model.program import Program
from tvm_fp8.quantization.report import Report
from tvm_fp8.schedules.core.records import Records

LEAST = np.iinfo(np.int64).min
X = np.arange(5) * 10


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rows, builder = tirx.Var("rows", "int64"), relax.BlockBuilder()
    x, i, d = (relax.Var(n, relax.TensorType(s, "int64")) for n, s in (("x", [rows]), ("i", [2]), ("d", [2])))
    with builder.function("main", [x, i, d]):
        with builder.dataflow():
            checks = Checks(builder)
            taken = builder.emit(R.take(x, checks.index(i, rows, "the lookup"), 0, mode="clip"))
            ratio = R.floor_divide(taken, checks.divisor(taken, d, "the ratio"))
            results = builder.emit_output(checks.results([taken, ratio, x]))
        builder.emit_func_output(results)
    signature = Signature(
        (Input("x", "int64", ("rows",)), Input("i", "int64", (2,)), Input("d", "int64", (2,), default=3)),
        {"rows": (1, None)},
        outputs=("taken", "ratio", "same"),
        guards=(("==", ("%", "rows", 2), 1),),
        checks=checks.made,
        ignored=("token_type_ids",),
    )
    target, folder = resolve_target("llvm"), tmp_path_factory.mktemp("checked")
    Model(Program(builder.get(), {}, signature, Report(())), target, Records.open(None, target)).save(folder)
    return folder


@pytest.fixture(scope="module")
def model(folder, target):
    return fp8.load_model(folder, target)


def test_every_output_has_its_name_and_dtype(model):
    outputs = model.run({"x": X, "i": [-5, 4], "token_type_ids": [0], "offset_mapping": None})
    assert {name: (each.dtype.name, each.tolist()) for name, each in outputs.items()} == {
        "taken": ("int64", [0, 40]),
        "ratio": ("int64", [0, 13]),
        "same": ("int64", X.tolist()),
    }
    main = model(X, [1, -1])
    assert (main.dtype, main.tolist()) == (np.float32, [10, 40])


@pytest.mark.parametrize("index", [5, 7, -6, 10**9, 2**40, LEAST])
def test_an_index_out_of_range_is_an_error_and_the_model_goes_on(model, index):
    with pytest.raises(IndexError, match="out of range, in the lookup"):
        model(X, [0, index], [0, 0])
    assert model(X, [1, 2]).tolist() == [10, 20]


def test_integer_division_never_traps(model):
    with pytest.raises(ZeroDivisionError, match="in the ratio"):
        model(X, [0, 1], [1, 0])
    assert model.run([LEAST], [0, 0], [-1, 2])["ratio"].tolist() == [LEAST, LEAST // 2]


def test_a_guard_is_stored_and_checked(model):
    with pytest.raises(ValueError, match=r"a rows of 4, but the model holds only where \(rows % 2\) == 1"):
        model(X[:4], [0, 0])


def test_an_integer_that_the_inputs_dtype_cannot_hold_is_refused(model):
    with pytest.raises(ValueError, match="i holds 18446744073709551615"):
        model(X, np.array([0, 2**64 - 1], np.uint64))


@pytest.mark.parametrize(
    "change",
    [
        {"guards": [["exec", "rows"]]},
        {"guards": [["<", "columns", 3]]},
        {"checks": []},
        {"checks": [{"error": "SystemExit", "message": ""}]},
        {"outputs": ["taken"]},
    ],
)
def test_a_damaged_signature_is_named(model, tmp_path, change):
    model.save(tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(ValueError, match="is damaged"):
        fp8.load_model(tmp_path, "llvm")
