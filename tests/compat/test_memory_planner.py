import numpy as np
from support import python, run_relax
from tvm import relax
from tvm.script import from_source
from tvm.target import Target

import tvm_fp8 as fp8
from tvm_fp8.compat.memory_planner import finalize_passes

BRANCHES = """
@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((2,), "float32"), adds: R.Tensor((), "bool")):
        if adds:
            y = R.add(R.sort(R.add(x, x)), x)
        else:
            y = R.multiply(R.sort(R.multiply(x, x)), x)
        return y
"""
STOCK = """
import numpy as np, tvm
from tvm import relax
from tvm.script import from_source
main = relax.VirtualMachine(tvm.compile(from_source(sys.argv[1]), "llvm"), tvm.cpu())["main"]
for adds in (True, False):
    print(main(*map(tvm.runtime.tensor, (np.float32([1, 3]), np.array(adds)))).numpy(), flush=True)
"""


def test_stock_tvm_runs_one_side_of_a_branch_and_fails_on_the_other():
    result = python(STOCK, BRANCHES, without=["torch"])
    assert result.stdout == "[3. 9.]\n" and result.returncode != 0, result.stderr


def test_we_run_both():
    executable = fp8.compile(from_source(BRANCHES), "llvm")
    results = [run_relax(executable, "llvm", np.float32([1, 3]), np.array(adds)) for adds in (True, False)]
    assert np.array(results).tolist() == [[3, 9], [1, 27]]


def test_a_module_with_no_branch_keeps_the_planner():
    passes = finalize_passes(relax.BlockBuilder().get(), Target("llvm"))
    assert "StaticPlanBlockMemory" in [each.info.name for each in passes]
