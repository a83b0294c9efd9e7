import re

import pytest
import tvm
from support import HOPPER
from tvm import s_tir, te

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import cuda_sources

ASYNC_COPIES = {"tirx.use_async_copy": True}


def pipelined(stages):
    """Doubles a matrix row by row, through shared memory."""
    x = te.placeholder((8, 32), "float32", "x")
    schedule = s_tir.Schedule(te.create_prim_func([x, te.compute(x.shape, lambda *at: x[at] * 2, "out")]))
    rows, columns = schedule.get_loops(out := schedule.get_sblock("out"))
    schedule.compute_at(copy := schedule.cache_read(out, 0, "shared"), rows)
    for loop in (columns, schedule.get_loops(copy)[-1]):
        schedule.bind(loop, "threadIdx.x")
    block, rows = schedule.split(rows, [1, None])
    schedule.bind(block, "blockIdx.x")
    for name, value in (("stage", [0, stages - 1]), ("order", [0, 1]), ("async_stages", [0])):
        schedule.annotate(rows, f"software_pipeline_{name}", value)
    return schedule.mod


def first_of_commit_and_wait(executable):
    (source,) = cuda_sources(executable.mod)
    return re.search("commit_group|wait_group", source.rpartition("__global__")[2])[0]


def test_stock_tvm_waits_before_it_commits():
    with tvm.transform.PassContext(config=ASYNC_COPIES):
        assert first_of_commit_and_wait(tvm.compile(pipelined(1), HOPPER)) == "wait_group"


def test_one_stage_is_refused():
    with (
        tvm.transform.PassContext(config=ASYNC_COPIES),
        pytest.raises(ValueError, match="at least two stages"),
    ):
        fp8.compile(pipelined(1), HOPPER)


def test_two_stages_commit_first():
    with tvm.transform.PassContext(config=ASYNC_COPIES):
        assert first_of_commit_and_wait(fp8.compile(pipelined(2), HOPPER)) == "commit_group"


def test_one_stage_of_ordinary_copies_is_allowed():
    (source,) = cuda_sources(fp8.compile(pipelined(1), HOPPER).mod)
    assert "cp.async.ca" not in source
