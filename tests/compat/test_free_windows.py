import fusions
import numpy as np
import pytest
import torch
import tvm
from importers.onnx.graphs import parse
from importers.onnx.test_operators import window_case
from support import HOPPER, run_tir, thread_by_thread
from tvm import te, tirx, topi

import tvm_fp8 as fp8
from tvm_fp8.compat.host_loops import bind_host_loops, host_stores

BY_ELEMENT = "a thread for each element"


def schedules_of(seed):
    node, rank, w, _ = window_case(seed)
    graph = parse(f"float[n, 4, {'6, ' * (rank - 1)}size] x", "y", node, 22, w=w)
    model = fp8.compile_model(graph, None, HOPPER, progress=False, check=False)
    return [each.schedule for each in fp8.explain(model)]


def test_stock_tvm_cannot_lower_what_dlight_makes_of_a_strided_convolution(monkeypatch):
    # In TIR, a float32 convolution is left to dlight.
    module = tvm.relax.transform.LegalizeOps()(fusions.module_of([283])[0])
    assert any("could not lower" in each.declined for each in fp8.explain(fp8.compile(module, HOPPER)))
    monkeypatch.setattr("tvm_fp8.schedules.rules.apply.fails_to_lower", lambda *_: False)
    with pytest.raises(tvm.error.InternalError, match="constant size stack allocation"):
        fp8.compile(module, HOPPER)


@pytest.mark.parametrize(("seed", "schedule"), [(4, "dlight Fallback"), (5, BY_ELEMENT), (32, BY_ELEMENT)])
def test_grouped_convolutions_over_a_free_width_compile(seed, schedule):
    assert schedule in schedules_of(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(160))
def test_every_window_over_a_free_width_has_a_schedule(seed):
    assert "none" not in schedules_of(seed)


def test_a_thread_adds_all_the_products_of_its_element():
    x, w = te.placeholder((tirx.Var("n", "int64"), tirx.Var("m", "int64"), 4)), te.placeholder((2, 2, 4))
    func = te.create_prim_func([x, w, topi.nn.group_conv1d_nwc(x, w, 1, 0, 2, groups=2)])
    bound = bind_host_loops(func)
    assert not host_stores(bound)
    image, filters = torch.randn(2, 4, 9), torch.randn(4, 2, 2)
    inputs = [image.permute(0, 2, 1).contiguous().numpy(), filters.permute(2, 1, 0).contiguous().numpy()]
    got = run_tir(thread_by_thread(bound), "llvm", inputs, (2, 7, 4), "float32")
    expected = torch.conv1d(image, filters, dilation=2, groups=2).permute(0, 2, 1)
    torch.testing.assert_close(torch.from_numpy(got), expected)


def test_the_threads_cover_every_element_of_several_free_sizes():
    x = te.placeholder((tirx.Var("n", "int64"), 3, tirx.Var("m", "int64")))
    func = te.create_prim_func([x, te.compute(x.shape, lambda *at: x[at] + 1)])
    executable = thread_by_thread(bind_host_loops(func))
    values = np.random.default_rng(0).standard_normal((2, 3, 300), np.float32)
    np.testing.assert_array_equal(run_tir(executable, "llvm", [values], values.shape, "float32"), values + 1)
