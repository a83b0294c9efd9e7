"""That a forked child works with our setting is tested with `linear`."""

import os
import signal

import psutil
import pytest
from support import IN_A_CHILD, python

THREADS = "print(tvm.runtime.num_threads())"
FORKED = """
import tvm
from tvm import s_tir, te
x = te.placeholder((64,))
schedule = s_tir.Schedule(te.create_prim_func([x, te.compute((64,), lambda i: x[i], "out")]))
schedule.parallel(schedule.get_loops(schedule.get_sblock("out"))[0])
copy, tensors = tvm.compile(schedule.mod, "llvm").jit()["main"], [tvm.runtime.empty((64,)) for _ in range(2)]
copy(*tensors)
print(in_a_child(lambda: copy(*tensors) is None, 1))
"""


@pytest.fixture
def no_setting(monkeypatch):
    for name in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


def test_stock_tvm_takes_half_the_logical_cpus(no_setting):
    threads = int(python(f"import tvm; {THREADS}", without=["torch"]).stdout)
    assert threads in {max(1, cpus // 2) for cpus in (os.cpu_count(), len(os.sched_getaffinity(0)))}


def test_we_take_the_physical_cores(no_setting):
    code = f"import tvm, tvm_fp8.compat.thread_pool as pool; pool.use_all_cores(); {THREADS}"
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False))
    assert int(python(code, without=["torch"]).stdout) == cores


def test_stock_tvm_hangs_in_a_forked_child(monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "2")
    result = python(IN_A_CHILD + FORKED, without=["torch"])
    assert result.stdout == f"{-signal.SIGALRM}\n", result.stderr
