import ctypes

import pytest
from support import IN_A_CHILD, python

from tvm_fp8.compat import openmp
from tvm_fp8.compat.thread_pool import cpu_threads

BUSY_TORCH = """
import psutil, torch
def threads():
    return {each.id: each.user_time for each in psutil.Process().threads()}
before = threads()
x = torch.ones(512, 1024) * 2
(worker,) = set(threads()) - set(before)
def uses_torchs_thread(call):
    call()
    start, total = threads(), lambda: sum(threads().values())
    while total() < sum(start.values()) + 1:
        call()
    return threads()[worker] - start[worker] > 0.1
def product():
    import tvm_fp8 as fp8
    return abs(fp8.linear(x.numpy(), fp8.quantize(x.numpy())) - 4096).max() < 0.01
"""
STOCK = """
import tvm
from tvm import s_tir, te
a = te.placeholder((512, 1024))
schedule = s_tir.Schedule(te.create_prim_func([a, te.compute(a.shape, lambda i, j: te.sin(a[i, j]), "out")]))
schedule.parallel(schedule.get_loops(schedule.get_sblock("out"))[0])
sines, out = tvm.compile(schedule.mod, "llvm").jit()["main"], tvm.runtime.empty((512, 1024))
print(uses_torchs_thread(lambda: sines(x, out)))
"""


@pytest.fixture
def two_threads(monkeypatch):
    for name in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, "2")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")


def test_stock_tvm_leaves_torchs_threads_idle(two_threads):
    result = python(BUSY_TORCH + STOCK)
    assert result.stdout == "False\n", result.stderr


def test_we_use_them_except_in_a_child_whenever_it_imports_us(two_threads):
    checks = (
        "print(in_a_child(product, 120), product(), uses_torchs_thread(product), in_a_child(product, 120))"
    )
    result = python(IN_A_CHILD + BUSY_TORCH + checks)
    assert result.stdout == "0 True True 0\n", result.stderr


@pytest.mark.parametrize(("failing", "status"), [(None, 0), (0, -1), (2, -1)])
def test_each_thread_gets_its_own_task_and_any_may_fail(failing, status):
    task_type = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_int), ctypes.c_void_p)
    launch_type, seen = ctypes.CFUNCTYPE(ctypes.c_int, task_type, ctypes.c_void_p, ctypes.c_int), []

    def task(number, group, data):
        seen.append((number, group[2], data))
        return -(number == failing)

    try:
        assert launch_type(openmp._launcher()(3))(task_type(task), 77, 0) == status
    finally:
        openmp._launcher()(cpu_threads())
    assert sorted(seen) == [(number, 3, 77) for number in range(3)]
