import pytest
import tvm
from support import HOPPER
from tvm.script import tirx as T

from tvm_fp8.lowering.pipeline import PIPELINE, cuda_sources


@T.prim_func(s_tir=True)
def scheduled(x: T.Buffer((32,), "float32")):
    for i in T.thread_binding(32, "threadIdx.x"):
        with T.sblock("fill"):
            at = T.axis.spatial(32, i)
            x[at] = T.float32(1)


@T.prim_func
def written(x: T.Buffer((32,), "float32")):
    T.device_entry()
    T.cta_id([1])
    lane = T.thread_id([32])
    x[lane] = T.float32(2)


def kernels(pipeline, **functions):
    (source,) = cuda_sources(tvm.compile(tvm.IRModule(functions), HOPPER, tir_pipeline=pipeline).mod)
    return source


@pytest.mark.parametrize("pipeline", ["s_tir", "tirx", "default"])
def test_no_stock_pipeline_builds_both_dialects(pipeline):
    with pytest.raises((RuntimeError, ValueError)):
        kernels(pipeline, scheduled=scheduled, written=written)


@pytest.mark.parametrize(
    ("pipeline", "func"), [("s_tir", scheduled), ("tirx", written)], ids=["s_tir", "tirx"]
)
def test_though_each_builds_its_own(pipeline, func):
    assert "__global__" in kernels(pipeline, main=func)


def test_ours_builds_both():
    source = kernels(PIPELINE, scheduled=scheduled, written=written)
    assert "scheduled_kernel" in source and "written_kernel" in source
