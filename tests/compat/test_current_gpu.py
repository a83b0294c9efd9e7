import contextlib
import re

import torch
import tvm
from support import HOPPER
from tvm import te

import tvm_fp8 as fp8
from tvm_fp8.compat.current_gpu import restoring_current_gpu


def test_stock_tvm_sets_the_device_once_and_never_sets_it_back():
    x = te.placeholder((64,))
    host = fp8.compile([x, te.compute((64,), lambda i: x[i] + x[i])], HOPPER).mod.inspect_source("ll")
    assert len(re.findall(r"load ptr, ptr @\.tvm_func\.__tvm_set_device", host)) == 1


def test_torch_is_asked_to_restore_a_gpu_and_not_a_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    with restoring_current_gpu(tvm.cuda(1)) as gpu, restoring_current_gpu(tvm.cpu()) as cpu:
        assert (gpu, cpu) == (1, None)
