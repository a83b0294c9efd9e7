"""Real tuning runs."""

import functools
import json
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from faulty import FAULTS, FaultyLayer
from support import assert_linear, encoding, run_tir
from tvm import rpc, te, tirx
from tvm.rpc.tracker import Tracker
from tvm.s_tir import meta_schedule as ms
from typer.testing import CliRunner

import tvm_fp8 as fp8
from tvm_fp8.cli import app
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import Linear
from tvm_fp8.schedules.core.trials import RECORDS, architecture, read_trials
from tvm_fp8.schedules.rules.matmul import recognised
from tvm_fp8.tuning.tasks import Task
from tvm_fp8.tuning.tuner import tune_tasks

LAYER = Linear(96, 256, encoding(), encoding(), None, "float32")


def wait_for_trials(folder, target, count, is_alive):
    while len(read_trials(folder, resolve_target(target))) < count:
        assert is_alive()
        time.sleep(0.05)


def test_a_program_in_a_users_format_is_tuned_and_its_records_used(target, tmp_path):
    mine = fp8.Format("tuned_e2m5", exponent_bits=2, mantissa_bits=5, bias=1, special="fn")
    m, k = tirx.Var("m", "int64"), te.reduce_axis((0, 128))
    a, b = te.placeholder((m, 128), "float16"), te.placeholder((128, 72), fp8.register(mine))
    c = te.compute((m, 72), lambda i, j: te.sum(a[i, k].astype("float32") * b[k, j].astype("float32"), k))
    (result,) = fp8.tune([a, b, c], target, tmp_path, 3, rows=[(2, 9)], progress=False)
    assert (result.rows, len(result.trials), result.errors) == ((2, 9), 3, {})
    assert 0 < result.tuned_microseconds <= result.default_microseconds

    tuned = fp8.compile([a, b, c], target, records=tmp_path)
    assert any("tuned" in choice.schedule for choice in fp8.explain(tuned)) == (result.config != "default")
    random = np.random.default_rng(0)
    x, codes = random.integers(-3, 4, (5, 128)).astype("float16"), fp8.encode(random.random((128, 72)), mine)
    got = run_tir(tuned, target, [x, codes], (5, 72), "float32")
    np.testing.assert_array_equal(got, x.astype(float) @ fp8.decode(codes, mine))

    stock = ms.database.JSONDatabase(work_dir=str(tmp_path / architecture(resolve_target(target))))
    theirs = {tuple(map(float, each.run_secs)) for each in stock.get_all_tuning_records()}
    assert theirs == {trial.seconds for trial in read_trials(tmp_path, resolve_target(target))}


@pytest.mark.gpu
@pytest.mark.parametrize("x_scaling", ["row", (1, 128), None])
def test_every_kind_of_layer_is_tuned_on_a_gpu(x_scaling, tmp_path, monkeypatch):
    monkeypatch.delenv("TVM_NUM_THREADS")
    x = torch.randn(100, 1024, device="cuda", dtype=torch.bfloat16)
    x, w = fp8.quantize(x, scaling=x_scaling) if x_scaling else x, fp8.quantize(torch.randn(768, 1024).cuda())
    call = functools.partial(fp8.linear, x, w, out_dtype="bfloat16")
    (result,) = fp8.tune(call, "cuda", tmp_path, 12, progress=False)
    assert not result.errors and 1 < result.tuned_microseconds <= result.default_microseconds < 30
    assert_linear(call(records=tmp_path), x, w)


@pytest.mark.slow
def test_a_killed_run_keeps_its_trials_and_the_next_resumes(target, tmp_path):
    command = ["tune", "--shape", "8,96,256", "--work-dir", str(tmp_path), "--target", target]
    with subprocess.Popen([sys.executable, "-m", "tvm_fp8", *command], stderr=subprocess.DEVNULL) as first:
        wait_for_trials(tmp_path, target, 2, lambda: first.poll() is None)
        refused = CliRunner().invoke(app, command).exception
        workers = psutil.Process(first.pid).children()
        first.send_signal(signal.SIGKILL)
    assert "another tuning run is writing" in str(refused)
    before = read_trials(tmp_path, resolve_target(target))

    more = ["--trials", str(len(before) + 2), "--json", "--plot", str(tmp_path / "plot.svg")]
    (result,) = json.loads(CliRunner().invoke(app, [*command, *more], catch_exceptions=False).stdout)
    assert read_trials(tmp_path, resolve_target(target))[: len(before)] == before
    assert list(result["trials"])[: len(before)] == [trial.config for trial in before]
    assert len(result["trials"]) == len(before) + 2 and "Trials" in (tmp_path / "plot.svg").read_text()
    assert workers and all(not each.is_running() or each.status() == "zombie" for each in workers)

    stored = next(tmp_path.glob(f"*/{RECORDS}")).read_bytes()
    table = CliRunner().invoke(app, [*command, "--trials", "2"], catch_exceptions=False).stdout
    assert result["config"] in table and next(tmp_path.glob(f"*/{RECORDS}")).read_bytes() == stored

    afresh = ["bench", "--shape", "8,96,256", "--records", str(tmp_path), "--target", target, "--json"]
    assert (
        json.loads(CliRunner().invoke(app, afresh, catch_exceptions=False).stdout)["worst"]["default/tuned"]
        > 0
    )


def test_a_candidate_that_goes_wrong_costs_one_trial(tmp_path):
    task, target = Task(FaultyLayer(**vars(LAYER)), ((2, 2),)), resolve_target("llvm")
    (result,) = tune_tasks([task], target, tmp_path, 64, tracker=None, timeout=8, progress=False)
    assert len(result.trials) == len(FAULTS) + 2 and result.config not in FAULTS
    assert result.errors == {
        "hangs": "it took over 8 s",
        "crashes": "it crashed",
        "writes_nothing": "its output differs from the default's at M = 2",
        "misses_by_one": "its output differs from the default's at M = 2",
        "does_not_build": "building failed: division by zero",
    }


def test_two_servers_measure_and_one_dies_on_the_way(target, tmp_path):
    tracker = Tracker("127.0.0.1", 19190, 19290, silent=True)
    options = {"key": "test", "tracker_addr": ("127.0.0.1", tracker.port), "no_fork": target == "cuda"}
    servers = [rpc.Server("127.0.0.1", 19300, 19400, silent=True, **options) for _ in range(2)]
    x, w = np.ones((8, 256), "bfloat16"), fp8.quantize(np.ones((96, 256), np.float32))
    call = functools.partial(fp8.linear, x, w, out_dtype="bfloat16")
    tune = functools.partial(fp8.tune, call, target, tmp_path, progress=False)
    address, finished, killed = f"127.0.0.1:{tracker.port}", threading.Event(), []

    def kill_one_in_a_trial():
        wait_for_trials(tmp_path, target, 1, lambda: not finished.is_set())
        while not killed and not finished.wait(0.01):
            for server in servers:
                children = psutil.Process(server.proc._proc.pid).children()
                if not killed and any("resource_tracker" not in str(each.cmdline()) for each in children):
                    server.terminate()
                    killed.append(server)

    try:
        while len(rpc.connect_tracker("127.0.0.1", tracker.port).summary()["server_info"]) < 2:
            time.sleep(0.1)
        with pytest.raises(ConnectionError, match="no server with the key 'other'; it has test"):
            tune(tracker=f"{address}/other")
        threading.Thread(target=kill_one_in_a_trial).start()
        (result,) = tune(4, tracker=f"{address}/test")
        assert killed and len(result.trials) == 4 and not result.errors
    finally:
        finished.set()
        for each in (*servers, tracker):
            each.terminate()
    with pytest.raises(ConnectionError, match=f"tracker at {address} does not answer"):
        tune(tracker=f"{address}/test")


@pytest.mark.gpu
def test_the_rule_works_in_a_users_own_tune_tir(tmp_path, target="cuda"):
    """For a CPU, the manual has it."""
    k = te.reduce_axis((0, 128))
    a, b = (te.placeholder((rows, 128), "float8_e4m3fn") for rows in (8, 64))
    c = te.compute((8, 64), lambda i, j: te.sum(a[i, k].astype("float32") * b[j, k].astype("float32"), k))
    func, resolved = te.create_prim_func([a, b, c]), resolve_target(target)
    database = ms.tune_tir(
        func,
        resolved,
        str(tmp_path),
        max_trials_global=2,
        space=ms.space_generator.PostOrderApply(sch_rules=[fp8.TuningRule()], postprocs=[], mutator_probs={}),
        strategy="replay-trace",
        cost_model="none",
        builder=ms.builder.LocalBuilder(f_build=fp8.TuningRule.build, max_workers=1, timeout_sec=120),
        num_tuning_cores=1,
        seed=0,
    )
    assert [float(each.run_secs[0]) < 1 for each in database.get_all_tuning_records()] == [True, True]
    best = fp8.compile(ms.tir_integration.compile_tir(database, func, resolved).mod, target)
    x, w = (np.random.default_rng(0).integers(-3, 4, (rows, 128)).astype("float8_e4m3fn") for rows in (8, 64))
    np.testing.assert_array_equal(
        run_tir(best, target, [x, w], (8, 64), "float32"), x.astype(float) @ w.astype(float).T
    )
    (choice,) = fp8.explain(best)
    assert choice.schedule in {each.schedule for each in recognised(func, None).candidates(resolved)}
