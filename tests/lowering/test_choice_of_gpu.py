"""`target="cuda:1"`, on a real GPU and on a simulated machine with several."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import tvm
from support import HOPPER, run_tir
from tvm import te
from tvm.target import Target
from typer.testing import CliRunner

import tvm_fp8 as fp8
from tvm_fp8.cli import app
from tvm_fp8.lowering import targets
from tvm_fp8.lowering.pipeline import cuda_sources
from tvm_fp8.lowering.targets import describe, device_of, gpu_index, resolve_target, why_not_here
from tvm_fp8.runtime.cache import load_or_build
from tvm_fp8.tuning import workers


@pytest.fixture
def three_gpus(monkeypatch):
    """An H100, an A100 and another H100, as far as targets can tell."""
    versions = ["9.0", "8.0", "9.0"]

    def cuda(index=0):
        return SimpleNamespace(index=index, exist=index < 3, compute_version=versions[index % 3])

    monkeypatch.setattr(targets, "tvm", SimpleNamespace(**vars(tvm) | {"cuda": cuda}))


def doubling(dtype="float32"):
    x = te.placeholder((2,), dtype)
    return [x, te.compute((2,), lambda i: x[i] + x[i])]


@pytest.mark.parametrize("name", ["cuda:1", torch.device("cuda", 1), tvm.cuda(1)], ids=repr)
def test_the_architecture_is_that_of_the_gpu_named(three_gpus, name):
    target = resolve_target(name)
    assert (describe(target), device_of(target).index, why_not_here(target)) == ("cuda sm_80", 1, None)
    assert [gpu_index(resolve_target(again)) for again in (target, str(target), target.export())] == [1] * 3
    assert "compiles this for sm_80" in cuda_sources(fp8.compile(doubling("float8_e5m2"), name).mod)[0]


@pytest.mark.parametrize("name", [None, "cuda", "cuda:0", torch.device("cuda"), tvm.cuda()], ids=repr)
def test_the_first_gpu_is_the_default(three_gpus, name):
    assert str(resolve_target(name)) == str(Target(HOPPER))


@pytest.mark.parametrize("name", ["cpu", torch.device("cpu"), tvm.cpu()], ids=repr)
def test_a_cpu_may_be_a_device_too(name):
    assert str(resolve_target(name)) == str(resolve_target("llvm"))
    doubled = run_tir(fp8.compile(doubling(), name), "llvm", [np.float32([1, 2])], (2,), "float32")
    assert doubled.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cuda:3", "there is no cuda:3: this process sees only cuda:0, cuda:1, cuda:2$"),
        (f"cuda:{2**32}", f"there is no cuda:{2**32}"),
        ("cuda:-1", "is not a target"),
        ("cuda:", "is not a target"),
        (torch.device("meta"), "'meta' is not a target"),
    ],
)
def test_a_gpu_that_is_not_there_is_refused_before_any_work(three_gpus, name, message):
    for call in (fp8.compile_model, fp8.load_model):
        with pytest.raises(ValueError, match=message):
            call("no such model", target=name)


def test_gpus_of_one_kind_share_their_cached_kernels(three_gpus):
    builds = []

    def build():
        builds.append(fp8.compile(doubling(), "llvm"))  # a stand-in, which loads with no driver
        return builds[-1]

    for name, count in (("cuda:0", 1), ("cuda:2", 1), ("cuda:1", 2)):
        load_or_build("on several GPUs", resolve_target(name), build)
        assert len(builds) == count


@pytest.mark.parametrize(("visible", "expected"), [("", "2"), ("7,GPU-5a,3", "3")])
def test_tuning_measures_on_the_gpu_named(three_gpus, monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(workers, "build_graph_timer", str)
    with workers.Workers(resolve_target("cuda:2"), None, 60) as pools:
        seen = pools._runners.map(lambda each, name: each.call(60, os.getenv, name), ["CUDA_VISIBLE_DEVICES"])
        assert list(seen) == [expected]


def test_bench_runs_in_a_process_that_sees_only_the_gpu_named(three_gpus, monkeypatch):
    arguments, started = ["bench", "--casts", "--target", "cuda:2"], []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(sys, "argv", ["tvm-fp8", *arguments])
    monkeypatch.setattr("subprocess.call", lambda command, env: started.append((command, env)) or 7)
    assert CliRunner().invoke(app, arguments).exit_code == 7
    ((command, environment),) = started
    assert (command[3:], environment["CUDA_VISIBLE_DEVICES"]) == ([*arguments, "--target", "cuda"], "2")


@pytest.mark.gpu
def test_a_model_runs_on_each_gpu_and_leaves_torchs_current_one(tmp_path):
    x, layer = torch.randn(4, 64), torch.nn.Linear(64, 64)
    first = fp8.compile_model(layer, target="cuda:0", example_inputs=x, progress=False)
    first.save(tmp_path)
    torch.testing.assert_close(first(x), layer(x), atol=0.15, rtol=0)
    for index in range(count := torch.cuda.device_count()):
        model = fp8.load_model(tmp_path, torch.device("cuda", index))
        assert model._device == tvm.cuda(index)
        assert torch.equal(model(x), first(x)) and torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match=f"there is no cuda:{count}"):
        fp8.load_model(tmp_path, f"cuda:{count}")
