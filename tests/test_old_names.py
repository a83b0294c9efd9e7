"""Programs that were written from earlier manuals, and what they pickled."""

import pickle

import numpy as np
from tvm.script import tirx as T
from tvm_fp8.schedules.kernel import Variant, entry_function
from tvm_fp8.schedules.operands import offset, scaled
from tvm_fp8.schedules.parsing import script

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.runtime.linear import plan_linear


def test_the_schedule_that_the_manual_showed_still_runs():
    x = np.array([[30, 1.125, 0, -2]], np.float32)

    def variant(op):
        def body(operands):
            @script
            def kernel():
                for row, column in T.grid(operands.m, op.n):
                    total: T.float32 = T.float32(0)
                    for k in range(op.k):
                        total += operands.load("x", row, k) * operands.load("w", column, k)
                    operands["out"][offset(row, op.n, column)] = scaled(op, operands, total, row, column)

            return kernel

        return Variant("cpu_plain", "scalar", body)

    w = fp8.quantize(np.eye(4, dtype=np.float32))
    op, m, inputs = plan_linear(x, w)
    tensors = inputs | {"out": inputs["x"].new((m, op.n), op.out_dtype)}
    run = build(entry_function(op, [variant(op)]), resolve_target("llvm"))
    run(*(tensors[name].argument(*operand) for name, operand in op.operands(m).items()))
    assert np.allclose(tensors["out"].value, x)


def test_pickles_that_name_the_old_modules_open():
    for value, old_module in (
        (fp8.Recipe(format="e5m2"), b"tvm_fp8.relax.recipe"),
        (fp8.get_format("e5m2"), b"tvm_fp8.formats"),
    ):
        stored = pickle.dumps(value, protocol=0).replace(type(value).__module__.encode(), old_module)
        assert old_module in stored and pickle.loads(stored) == value
