import numpy as np
import pytest
import tvm
from support import run_relax
from tvm import te
from tvm.script import from_source
from tvm.target import Target

import tvm_fp8 as fp8
from tvm_fp8.schedules.rules.cpu_loops import CpuLoops

X = np.float32([[1], [2], [3]])


def test_stock_inlining_adds_the_bias_twice():
    x, k = te.placeholder((3, 1)), te.reduce_axis((0, 1))
    total = te.compute((3,), lambda i: te.sum(x[i, k], k))
    func = te.create_prim_func([x, te.compute((3,), lambda i: total[i] + 10)])
    y = tvm.runtime.empty((3,), "float32")
    tvm.compile(CpuLoops().apply(func, Target("llvm"), False).mod, "llvm")(tvm.runtime.tensor(X), y)
    assert y.numpy().tolist() == [21, 22, 23]


@pytest.mark.parametrize("reduction", ["R.sum(x, 1)", "R.matmul(x, R.const([1.0]))", "R.max(x, 1)"])
def test_we_add_it_once(reduction, target):
    mod = from_source(f"""
@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((3, 1), "float32")):
        return R.add({reduction}, R.const(10.0))
""")
    assert run_relax(fp8.compile(mod, target), target, X).tolist() == [11, 12, 13]
