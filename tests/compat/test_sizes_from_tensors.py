import numpy as np
import pytest
import tvm
from support import run_relax
from tvm import ir, relax, tirx
from tvm.relax import op as R

import tvm_fp8 as fp8
from tvm_fp8.relax import graph, lower


def counting():
    builder, size = relax.BlockBuilder(), tirx.Var("size", "int64")
    count = relax.Var("count", relax.TensorType([1], "int64"))
    with builder.function("main", [count]):
        with builder.dataflow():
            builder.match_cast(builder.emit(R.tensor_to_shape(count)), relax.ShapeType([size]))
            numbers = builder.emit(R.arange(0, size * 2, 1, "int64"))
            result = builder.emit_output(R.add(numbers, R.ones([size * 2], "int64")))
        builder.emit_func_output(result)
    return builder.get()


def test_stock_tvm_renames_a_size_in_a_type_but_not_in_the_call_that_has_it():
    mod: ir.IRModule = relax.transform.DecomposeOpsForInference()(counting())
    calls = graph.bindings_of(relax.transform.CanonicalizeBindings()(mod)["main"])
    var, call = next(each for each in calls.items() if graph.op_name(each[1]) == "arange")
    assert "size" in str(call.args[1]) and "size" not in str(var.ty.shape.values[0])


def test_we_run_it():
    assert run_relax(fp8.compile(counting(), "llvm"), "llvm", np.int64([2])).tolist() == [1, 2, 3, 4]


def scaled_count():
    """The kernel that counts also takes in a value from before the size is known."""
    builder, size = relax.BlockBuilder(), tirx.Var("size", "int64")
    count = relax.Var("count", relax.TensorType([1], "int64"))
    with builder.function("main", [count]):
        with builder.dataflow():
            factor = builder.emit(R.add(count, count))
            builder.match_cast(builder.emit(R.tensor_to_shape(count)), relax.ShapeType([size]))
            result = builder.emit_output(R.multiply(R.arange(0, size, 1, "int64"), factor))
        builder.emit_func_output(result)
    return builder.get()


def test_stock_fusion_uses_a_size_before_it_is_known(monkeypatch):
    monkeypatch.setattr(lower, "define_sizes_first", lambda mod: mod)
    with pytest.raises(tvm.error.InternalError, match="has not been computed"):
        lower.lower(scaled_count(), tvm.target.Target("llvm"))


def test_we_find_the_size_first():
    assert run_relax(fp8.compile(scaled_count(), "llvm"), "llvm", np.int64([3])).tolist() == [0, 6, 12]
