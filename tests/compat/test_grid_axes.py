import numpy as np
import pytest
import torch
import tvm_ffi
from support import HOPPER, relax_module, run_relax, variable
from tvm import ir, relax, sym, te, tirx, topi
from tvm.relax import op as R
from tvm.s_tir import dlight
from tvm.target import Target

import tvm_fp8 as fp8
from tvm_fp8.compat.grid_axes import fold_grids
from tvm_fp8.lowering.pipeline import cuda_sources
from tvm_fp8.schedules.rules.apply import apply_rules
from tvm_fp8.support.search import find

# Each has a shape less its batch, an operator, and the same in torch.
PROGRAMS = {
    "matmul": ((5, 5), lambda x: R.matmul(x, x), lambda x: x @ x),
    "float16 matmul": (
        (64, 64),
        lambda x: R.matmul(R.astype(x, "float16"), R.astype(x, "float16"), "float32"),
        lambda x: x @ x,
    ),
    "linear": ((70, 4), lambda x: R.matmul(x, relax.const(np.eye(4, dtype="f4"))), lambda x: x),
    "conv2d": (
        (2, 8, 8),
        lambda x: R.nn.conv2d(x, relax.const(np.ones((3, 2, 3, 3), "f4")), padding=1),
        lambda x: torch.conv2d(x, x.new_ones(3, 2, 3, 3), padding=1),
    ),
    "cumsum": ((9,), lambda x: R.cumsum(x, axis=-1), lambda x: x.cumsum(-1)),
    "cumsum across": ((3, 2), lambda x: R.cumsum(x, axis=1), lambda x: x.cumsum(1)),
    "sort": ((9,), lambda x: R.sort(x, axis=-1), lambda x: x.sort(-1).values),
    "softmax": ((9,), lambda x: R.nn.softmax(x), lambda x: x.softmax(-1)),
}


def compiled(name, target):
    shape, body, _ = PROGRAMS[name]
    return fp8.compile(relax_module([variable("x", (tirx.Var("batch", "int64"), *shape))], body), target)


def by_dlight(batch):
    a, b, k = te.placeholder((batch, 8, 8)), te.placeholder((batch, 8, 8)), te.reduce_axis((0, 8))
    func = te.create_prim_func(
        [a, b, te.compute(a.shape, lambda n, i, j: te.sum(a[n, i, k] * b[n, k, j], k))]
    )
    return dlight.gpu.Matmul().apply(func, Target(HOPPER), False).mod["main"]


def test_stock_dlight_puts_a_batch_on_a_short_axis():
    assert "blockIdx.y" in by_dlight(tirx.Var("batch", "int32")).script()


def test_only_a_grid_that_may_overflow_is_folded():
    assert "blockIdx.y" in fold_grids(by_dlight(65535)).script()
    assert "blockIdx.y" not in fold_grids(by_dlight(65536)).script()


@pytest.mark.parametrize("name", ["matmul", "cumsum", "sort"])
def test_a_free_batch_is_on_the_long_axis(name):
    (source,) = cuda_sources(compiled(name, HOPPER).mod)
    assert "blockIdx.x" in source and "blockIdx.y" not in source and "blockIdx.z" not in source


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_large_batch_runs(name):
    (shape, _, expected), executable = PROGRAMS[name], compiled(name, "cuda")
    for batch in (3, 70_001):
        x = torch.randint(-3, 4, (batch, *shape), device="cuda", dtype=torch.int8).float()
        got = torch.from_numpy(run_relax(executable, "cuda", x.cpu().numpy()))
        torch.testing.assert_close(got.cuda(), expected(x))


@pytest.mark.parametrize("width", [5, 1024])
def test_an_empty_grid_is_not_launched(width):
    """Where the threads divide the width, the kernel has no test of its own."""
    x = te.placeholder((tirx.Var("n", "int64"), width))
    func, _ = apply_rules(te.create_prim_func([x, topi.exp(x)]), Target(HOPPER))
    (guard,) = find(func.body, tirx.IfThenElse)
    assert "blockIdx.x" in str(guard.then_case.thread_binding)
    holds = (
        tvm_ffi.structural_map(guard.condition, (ir.Var, lambda _, n=n: tirx.const(n, "int64")))
        for n in (0, 1)
    )
    assert [bool(sym.Analyzer().simplify(each)) for each in holds] == [False, True]
