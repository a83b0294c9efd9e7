"""A server's life: M changes from call to call, and memory must stay flat."""

import gc
import itertools

import numpy as np
import psutil
import pytest
import torch
import tvm
from support import unscaled

import tvm_fp8 as fp8
from tvm_fp8.runtime import kernels

K = 64


def resident_mib():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


@pytest.mark.slow
def test_ten_thousand_calls(device):
    values = torch.randint(-8, 9, (600, K), device=device).float()
    values[:, 0] = 448  # every scale is then 1, and every value exact
    identity, arrays = unscaled(torch.eye(K), device), values.cpu().numpy()
    kinds = [lambda m: values[:m], lambda m: tvm.runtime.tensor(arrays[:m], tvm.device(device))]
    rows = itertools.cycle(kinds + [lambda m: arrays[:m]] * (device == "cpu"))

    def call(m):
        got = fp8.linear(fp8.quantize(next(rows)(m)), identity)
        assert torch.equal(torch.from_dlpack(got), values[:m])

    sizes = np.random.default_rng(0).integers(1, len(values), 10_000).tolist()
    for m in sizes[:2000]:
        call(m)
    before = resident_mib(), torch.cuda.memory_allocated(), kernels.compiled.cache_info().misses
    for m in sizes[2000:]:
        call(m)
    assert resident_mib() - before[0] < 16  # the outputs of any one kind come to 195
    assert (torch.cuda.memory_allocated(), kernels.compiled.cache_info().misses) == before[1:]


def test_a_model_does_not_keep_a_buffer_for_every_length(target):
    layer, x = torch.nn.Linear(16, 2**14), torch.randn(400, 16)
    model = fp8.compile_model(layer, "weight-only", target, example_inputs=x[:2], progress=False)
    expected, addresses = model(x), psutil.Process().memory_info().vms  # a GPU's memory takes them too
    for m in range(200, 400):  # 3750 MiB of outputs
        torch.testing.assert_close(model(x[:m])[-1], expected[m - 1])
    assert psutil.Process().memory_info().vms - addresses < 2**30
