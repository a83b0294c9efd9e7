import numpy as np
import tvm
from support import relax_module, run_relax, variable
from tvm import relax

import tvm_fp8 as fp8

X = np.array([np.nan, -1, 2], np.float32)


def module():
    return relax_module([variable("x", (3,))], relax.op.nn.relu)


def test_stock_tvm_turns_a_nan_into_zero():
    assert run_relax(tvm.compile(module(), "llvm"), "llvm", X).tolist() == [0, 0, 2]


def test_ours_keeps_it(target):
    np.testing.assert_array_equal(run_relax(fp8.compile(module(), target), target, X), [np.nan, 0, 2])
