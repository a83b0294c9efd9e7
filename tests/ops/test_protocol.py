"""A new operator gets the kernel cache, `explain`, tuning, records and Relax from the protocol alone."""

import functools

import numpy as np
import pytest
from outer_product import OuterProduct
from support import relax_module, run_relax, variable
from tvm import tirx

import tvm_fp8 as fp8
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.relax import operators
from tvm_fp8.runtime import kernels
from tvm_fp8.runtime.tensors import wrap
from tvm_fp8.schedules.core.trials import Trial, read_trials
from tvm_fp8.tuning.database import Database
from tvm_fp8.tuning.tasks import kernels_in, tasks_for

CPU = resolve_target("llvm")


def plan_outer(x, w):
    return OuterProduct(x.dtype.name), len(x), len(w), {"x": wrap(x, "x"), "w": wrap(w, "w")}


def outer(x, w, records=None):
    op, *sizes, inputs = plan_outer(x, w)
    out = inputs["x"].new(tuple(sizes), op.dtype)
    kernels.run(op, sizes, inputs | {"out": out}, records)
    return out.value


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(kernels.planners, outer, plan_outer)
    if "tvm_fp8.outer_product" not in operators.registered:
        operators.register(OuterProduct)


@pytest.fixture
def records(tmp_path):
    """Made-up times, by which rows win for M of 2 to 9 and N of 4 to 6."""
    with Database(tmp_path, CPU) as database:
        for config, seconds in (("default", 2.0), ("outer by_rows=1", 1.0)):
            database.add(Trial(OuterProduct("float32").key, ((2, 9), (4, 6)), config, (seconds,)))
    return tmp_path


def vectors(m, n):
    return np.arange(m, dtype="float32") - 2, np.arange(n, dtype="float32") + 1


def graph(m, n):
    params = [variable("x", (m,)), variable("w", (n,))]
    return relax_module(params, lambda x, w: operators.call("tvm_fp8.outer_product", [x, w]))


def test_one_compiled_kernel_takes_any_sizes():
    outer(*vectors(1, 1))
    before = kernels.compiled.cache_info().misses
    for sizes in ((3, 7), (0, 4), (4, 0), (70, 2)):
        np.testing.assert_array_equal(outer(*vectors(*sizes)), np.outer(*vectors(*sizes)))
    assert kernels.compiled.cache_info().misses == before


@pytest.mark.parametrize(("m", "n", "is_tuned"), [(2, 4, True), (9, 6, True), (10, 5, False), (5, 7, False)])
def test_a_record_holds_where_both_sizes_are_in_its_ranges(m, n, is_tuned, records):
    (choice,) = fp8.explain(outer, *vectors(m, n), records=records)
    assert choice.schedule == ("by rows, tuned" if is_tuned else "by columns")
    np.testing.assert_array_equal(outer(*vectors(m, n), records), np.outer(*vectors(m, n)))


def test_relax_calls_it_and_explains_it(records):
    executable = fp8.compile(graph(tirx.Var("m", "int64"), tirx.Var("n", "int64")), "llvm", records=records)
    assert [(each.kernel, each.rows, each.schedule) for each in fp8.explain(executable)] == [
        ("outer product of float32", "2 <= M <= 9, 4 <= N <= 6", "by rows, tuned"),
        ("outer product of float32", "any M", "by columns"),
    ]
    for sizes in ((3, 5), (3, 8)):
        np.testing.assert_array_equal(
            run_relax(executable, "llvm", *vectors(*sizes)), np.outer(*vectors(*sizes))
        )


def test_a_static_size_rules_variants_out_and_is_tuned_as_it_is(records):
    mod = graph(tirx.Var("m", "int64"), 40)
    assert [each.schedule for each in fp8.explain(fp8.compile(mod, "llvm", records=records))] == [
        "by columns"
    ]
    assert [task.ranges for task in tasks_for(kernels_in(mod, CPU, None), CPU, [(1, 8)])] == [
        ((1, 8), (40, 40))
    ]


def test_the_tuner_times_it_and_stores_both_ranges(tmp_path):
    (result,) = fp8.tune(functools.partial(outer, *vectors(30, 20)), "llvm", tmp_path, progress=False)
    assert (result.kernel, result.rows) == ("outer product of float32, N = 20", (30, 30))
    assert set(result.trials) == {"default", "outer by_rows=1"} and not result.errors
    assert {(each.kernel, each.ranges) for each in read_trials(tmp_path, CPU)} == {
        ("outer_product dtype=float32", ((30, 30), (20, 20)))
    }
