"""`tvm-fp8 compile` is killed while it streams the weights, and while it stores its kernels."""

import signal

import numpy as np
import pytest
import torch
from support import python
from tiny_models import saved_with_tokenizer

import tvm_fp8 as fp8
from tvm_fp8.cli import app

KILLED = """
import itertools, os, signal
from tvm_fp8.cli import app
from tvm_fp8.relax.weights import Weight

def killed_at(count, function):
    calls = itertools.count()
    return lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == count else function(*args)

if sys.argv[1] == "weights":
    Weight.load = killed_at(3, Weight.load)
else:
    die = killed_at(0, None)
    sys.addaudithook(lambda event, args: event == "os.rename" and ".building" in str(args[0]) and die())
app(sys.argv[2:])
"""


def contents(*folders):
    return {path: path.read_bytes() for folder in folders for path in folder.iterdir()}


@pytest.mark.slow
def test_nothing_is_lost_and_the_next_run_tidies_up(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_FP8_CACHE_DIR", str(cache := tmp_path / "cache"))
    source, out = saved_with_tokenizer("square", tmp_path / "source"), tmp_path / "out"
    fp8.compile_model(torch.nn.Linear(4, 4), None, "llvm", example_inputs=torch.ones(2, 4)).save(out)
    before, command = contents(source, out), ["compile", str(source), "-o", str(out), "--target", "llvm"]
    for moment in ("weights", "kernels"):
        result = python(KILLED, moment, *command)
        assert result.returncode == -signal.SIGKILL, result.stderr
        assert contents(source, out) == before
    assert list(cache.rglob(".building*"))
    app(command, standalone_mode=False)
    assert not list(cache.rglob(".building*")) and not list(out.glob(".*"))
    assert np.isfinite(fp8.load_model(out, "llvm")([[1, 2, 3]])).all()
