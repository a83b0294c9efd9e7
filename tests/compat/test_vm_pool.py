from pathlib import Path

import numpy as np
import psutil
import pytest
import tvm
import tvm_ffi
from support import python, relax_module, variable
from tvm import relax, tirx

CALLS, MIB = 24, 40  # the C library maps a block this large by itself, and returns it when it is freed


def growth_in_mib(before_call):
    """Of the address space, over calls whose outputs all differ in size."""
    x = variable("x", (tirx.Var("m", "int64"), 1), "uint8")
    mod = relax_module([x], lambda x: relax.op.broadcast_to(x, (x.ty.shape[0], 2**13)))
    main = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu(), "pooled")["main"]
    before = psutil.Process().memory_info().vms
    for m in range(MIB * 2**7, MIB * 2**7 + CALLS):
        before_call(m)
        main(tvm.runtime.tensor(np.zeros((m, 1), np.uint8)))
    grown = psutil.Process().memory_info().vms - before
    tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")()
    return grown >> 20


@pytest.fixture(scope="module")
def growth():
    """In a new process, since one that has run other tests has free memory to reuse."""
    code = """
import runpy, sys
from tvm_fp8.compat.vm_pool import PoolLimit
sys.path.append(sys.argv[2])
page = runpy.run_path(sys.argv[1])
print(*map(page["growth_in_mib"], (lambda _: None, PoolLimit().before_call)))
"""
    result = python(code, __file__, Path(__file__).parents[1])
    assert result.returncode == 0, result.stderr
    return dict(zip(("stock", "ours"), map(int, result.stdout.split()), strict=True))


def test_the_stock_pool_keeps_a_buffer_of_every_size(growth):
    assert growth["stock"] > (CALLS - 4) * MIB


def test_ours_keeps_a_few(growth):
    assert growth["ours"] < 8 * MIB
