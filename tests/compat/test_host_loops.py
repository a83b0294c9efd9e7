import numpy as np
import pytest
from support import HOPPER, relax_module, run_relax, variable
from tvm import relax, te, tirx, topi
from tvm.relax import op as R
from tvm.script import tirx as T
from tvm.target import Target

import tvm_fp8 as fp8
from tvm_fp8.compat.host_loops import host_stores
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.relax.lower import lower

ROWS, ONES = relax.const(np.int64([[2], [0]])), relax.const(np.ones((2, 4, 3), "float32"))
PROGRAMS = {
    "scatter_nd": (
        lambda x: R.scatter_nd(x, ROWS, ONES, "add"),
        lambda x: x + np.isin(np.arange(len(x)), [0, 2])[:, None, None],
    ),
    "argsort": (lambda x: R.argsort(x, 1), lambda x: x.argsort(1)),
    "sort": (lambda x: R.sort(x, 0), lambda x: np.sort(x, 0)),
    "cumsum": (lambda x: R.cumsum(x, 1), lambda x: x.cumsum(1)),
    "cumprod": (lambda x: R.cumprod(x, 1), lambda x: x.cumprod(1)),
    "cumprod along rows": (lambda x: R.cumprod(x, 2), lambda x: x.cumprod(2)),
}


def module(name):
    return relax_module([variable("x", (tirx.Var("n", "int64"), 4, 3))], PROGRAMS[name][0])


def stores_on_the_host(mod):
    kernels = (func for func in mod.functions.values() if isinstance(func, tirx.PrimFunc))
    return [
        store for func in kernels if not func.attrs.get("tirx.is_host_func") for store in host_stores(func)
    ]


def test_stock_scatter_nd_transposes_its_indices_on_the_host():
    with Target(HOPPER):
        assert stores_on_the_host(relax.transform.LegalizeOps()(module("scatter_nd")))


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_stage_is_a_kernel(name):
    assert not stores_on_the_host(lower(module(name), resolve_target(HOPPER))[0])


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_they_are_right(name):
    x = np.random.default_rng(0).standard_normal((5, 4, 3), np.float32)
    got = run_relax(fp8.compile(module(name), "cuda"), "cuda", x)
    np.testing.assert_allclose(got, PROGRAMS[name][1](x), atol=1e-6, rtol=1e-6)


def test_a_store_that_cannot_be_moved_to_the_gpu_is_refused():
    @T.prim_func(s_tir=True)
    def half_scheduled(x: T.Buffer((32,), "float32")):
        x[0] = T.float32(1)
        for i in T.thread_binding(32, "threadIdx.x"):
            x[i] = x[i] + T.float32(1)

    with pytest.raises(ValueError, match="half_scheduled writes x outside any GPU kernel"):
        fp8.compile(half_scheduled, HOPPER)


def test_a_reduction_whose_length_depends_on_the_element_gets_a_kernel():
    x, regions = te.placeholder((1, 2, 6, 7)), te.placeholder((tirx.Var("n", "int64"), 5))
    func = te.create_prim_func([x, regions, topi.vision.roi_align(x, regions, (2, 3), 1.0, "avg", 0)])
    assert [each.schedule for each in fp8.explain(fp8.compile(func, HOPPER))] == ["a thread for each element"]
