import pytest
import torch
import tvm
from support import HOPPER
from tvm.script import tirx as T
from tvm.target import Target

from tvm_fp8.lowering.pipeline import build


@T.prim_func(s_tir=True)
def invalid(x: T.Buffer((1,), "float32")):
    for i in T.thread_binding(1, "threadIdx.x"):
        x[i] = T.call_extern("float32", "nonsense")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_stock_tvm_lets_invalid_cuda_pass():
    assert "nonsense" in tvm.compile(invalid, HOPPER).mod.imports[0].inspect_source("cuda")


def test_we_report_it():
    with pytest.raises(RuntimeError, match='"nonsense" is undefined'):
        build(invalid, Target(HOPPER))
