"""Threads and processes that meet in one kernel cache, and caches that are in a bad way."""

import concurrent.futures
import signal

import pytest
from support import python

# Four threads start at once on kernels that nobody has compiled, two on each.
THREADS = """
import concurrent.futures, sys, numpy as np, tvm, tvm_fp8 as fp8
def product(k):
    x = np.arange(3 * k, dtype=np.float32).reshape(3, k) % 5
    x[:, 0] = 448
    on_device = tvm.runtime.tensor(x, tvm.device(sys.argv[1]))
    w = fp8.quantize(on_device)
    np.testing.assert_array_equal(w.dequantize().numpy(), x)
    np.testing.assert_array_equal(fp8.linear(on_device, w).numpy(), x @ x.T)
    return k
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    print(sum(pool.map(product, [16, 32, 16, 32])))
"""
SCALE = "import numpy as np, tvm_fp8\nprint(tvm_fp8.quantize(np.full((1, 9), 896, np.float32)).scale[0, 0])\n"
WIDER = SCALE.replace("(1, 9)", "(1, 10)")
NO_COMPILER = "import tvm; tvm.compile = None\n"
# Permissions do not bind root.
AS_A_USER = """
import ctypes
libc, header, capabilities = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
assert libc.capset(header, capabilities) == 0
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_FP8_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run(code, *args):
    return python(code, *args, without=["torch"])


def test_threads_of_several_processes_fill_one_cache(folder, device):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for result in pool.map(run, [THREADS] * 2, [device] * 2):
            assert (result.stdout, result.stderr) == ("96\n", "")
    assert [path.suffix for path in folder.iterdir()] == [".so"] * 6
    result = run(NO_COMPILER + THREADS, device)
    assert (result.stdout, result.stderr) == ("96\n", "")


def test_a_read_only_cache_is_read_and_what_it_lacks_is_compiled(folder):
    assert run(SCALE).stdout == "2.0\n"
    folder.chmod(0o500)
    result = run(AS_A_USER + NO_COMPILER + SCALE)
    assert (result.stdout, result.stderr) == ("2.0\n", "")
    result = run(AS_A_USER + WIDER)
    assert result.stdout == "2.0\n" and f"cannot be cached in {folder} (Permission denied)" in result.stderr
    assert len(list(folder.iterdir())) == 1


def test_a_kill_while_a_kernel_is_stored_leaves_a_cache_that_works(folder):
    kill = "import os, pathlib; pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)\n"
    assert run("import tvm_fp8\n" + kill + SCALE).returncode == -signal.SIGKILL
    assert [path.suffix for path in folder.iterdir()] == [".partial"]
    assert run(SCALE).stdout == "2.0\n"
    assert [path.suffix for path in folder.iterdir()] == [".so"]


def test_processes_that_drop_each_others_kernels_are_still_right(folder, monkeypatch):
    monkeypatch.setenv("TVM_FP8_CACHE_MB", "0")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for result in pool.map(run, [THREADS] * 2, ["cpu"] * 2):
            assert (result.stdout, result.stderr) == ("96\n", "")
    assert not list(folder.iterdir())


def test_a_cache_may_be_deleted_while_it_is_in_use(folder):
    result = run(f"{SCALE}import shutil, sys; shutil.rmtree(sys.argv[1])\n{SCALE}{WIDER}", folder)
    assert (result.stdout, result.stderr) == ("2.0\n" * 3, "")
