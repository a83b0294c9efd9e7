import fusions
import numpy as np
import pytest
import tvm
from importers.onnx.graphs import parse
from importers.onnx.test_operators import window_case
from support import HOPPER, run_tir, thread_by_thread
from tvm import te, tirx

import tvm_fp8 as fp8
from tvm_fp8.compat.host_loops import bind_host_loops


def test_stock_tvm_cannot_lower_what_dlight_makes_of_a_strided_convolution(monkeypatch):
    # In TIR, a float32 convolution is left to dlight.
    module = tvm.relax.transform.LegalizeOps()(fusions.module_of([283])[0])
    assert any("could not lower" in each.declined for each in fp8.explain(fp8.compile(module, HOPPER)))
    monkeypatch.setattr("tvm_fp8.schedules.rules.apply.fails_to_lower", lambda *_: False)
    with pytest.raises(tvm.error.InternalError, match="constant size stack allocation"):
        fp8.compile(module, HOPPER)


@pytest.mark.parametrize(("seed", "schedule"), [(4, "dlight Fallback"), (5, "a thread for each element")])
def test_grouped_convolutions_over_a_free_width_compile(seed, schedule):
    node, _, w, _ = window_case(seed)
    model = fp8.compile_model(
        parse("float[n, 4, 6, size] x", "y", node, 22, w=w), None, HOPPER, progress=False
    )
    assert schedule in [each.schedule for each in fp8.explain(model)]


def test_the_threads_cover_every_element_of_several_free_sizes():
    x = te.placeholder((tirx.Var("n", "int64"), 3, tirx.Var("m", "int64")))
    func = te.create_prim_func([x, te.compute(x.shape, lambda *at: x[at] + 1)])
    executable = thread_by_thread(bind_host_loops(func))
    values = np.random.default_rng(0).standard_normal((2, 3, 300), np.float32)
    np.testing.assert_array_equal(run_tir(executable, "llvm", [values], values.shape, "float32"), values + 1)
