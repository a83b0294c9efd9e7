import numpy as np
import psutil
import tvm
import tvm_ffi
from support import relax_module, variable
from tvm import relax, tirx

from tvm_fp8.compat.vm_pool import PoolLimit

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


def test_the_stock_pool_keeps_a_buffer_of_every_size():
    assert growth_in_mib(lambda _: None) > (CALLS - 4) * MIB


def test_ours_keeps_a_few():
    assert growth_in_mib(PoolLimit().before_call) < 8 * MIB
