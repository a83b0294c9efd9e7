"""A forked child has none of its parent's threads, whatever they were doing."""

import pytest
from decoders import compiled, decoder
from support import IN_A_CHILD, python

FORK = IN_A_CHILD + "import sys, threading, numpy as np, tvm, tvm_fp8 as fp8\n"
EXECUTABLE = """
from tvm import te
x = te.placeholder((256, 256))
codes = te.compute(x.shape, lambda i, j: x[i, j].astype("float8_e4m3fn"))
executable = fp8.compile([x, te.compute(x.shape, lambda i, j: codes[i, j].astype("float32"))], "llvm")
def check():
    executable(np.full((256, 256), 17, np.float32), out := np.zeros((256, 256), np.float32))
    return (out == 16).all()
print(check(), in_a_child(check))
"""
BUSY_MODEL = """
model, ids, is_over = fp8.load_model(sys.argv[1], "llvm"), np.arange(40)[None], threading.Event()
def keep_calling(call):
    while not is_over.is_set():
        call()
for call in (lambda: model(ids).tolist(), lambda: model.generate([[1, 2, 3]], 8)[0].tokens):
    expected, threads = call(), [threading.Thread(target=keep_calling, args=[call]) for _ in range(2)]
    is_over.clear()
    for thread in threads:
        thread.start()
    print({in_a_child(lambda: call() == expected) for _ in range(10)})
    is_over.set()
    for thread in threads:
        thread.join()
"""


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "2")


def test_an_executable_that_has_run_on_two_threads_runs_in_a_child():
    result = python(FORK + EXECUTABLE, without=["torch"])
    assert result.stdout == "True 0\n", result.stderr


def test_a_model_that_other_threads_are_running_runs_in_a_child(tmp_path):
    compiled(decoder("llama"), "llvm").save(tmp_path)
    result = python(FORK + BUSY_MODEL, tmp_path, without=["torch"])
    assert result.stdout == "{0}\n{0}\n", result.stderr
