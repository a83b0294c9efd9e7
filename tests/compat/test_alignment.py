import signal

import numpy as np
from support import python

from tvm_fp8.compat.alignment import BUFFER_ALIGNMENT, aligned_copy

MISALIGNED = """
import numpy as np, tvm, tvm_ffi
from tvm import s_tir, te
x = te.placeholder((64,))
schedule = s_tir.Schedule(te.create_prim_func([x, te.compute((64,), lambda i: x[i] + x[i], "out")]))
schedule.vectorize(schedule.get_loops(schedule.get_sblock("out"))[0])
memory = np.ones(80, np.float32)
start = next(i for i in range(4) if memory[i:].ctypes.data % 16)
view = tvm_ffi.from_dlpack(memory[start : start + 64])
tvm.compile(schedule.mod, "llvm")(view, view)
"""


def test_stock_tvm_crashes_on_a_misaligned_tensor():
    result = python(MISALIGNED, without=["torch"])
    assert result.returncode == -signal.SIGSEGV, result.stderr


def test_a_copy_is_aligned_and_equal():
    for size in range(1, 40):
        array = np.arange(2 * size, dtype=np.uint8)[1::2]
        copy = aligned_copy(array)
        assert copy.ctypes.data % BUFFER_ALIGNMENT == 0 and copy.tolist() == array.tolist()
