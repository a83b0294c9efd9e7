"""The largest or least of long rows takes many threads."""

import numpy as np
import pytest
import tvm
from support import HOPPER, relax_module, variable
from tvm import relax, tirx
from tvm.relax import op as R

import tvm_fp8 as fp8


def extremes(dtype, *axes):
    x = variable("x", (tirx.Var("rows", "int64"), tirx.Var("columns", "int64")), dtype)

    def body(x):
        emit = relax.BlockBuilder.current().emit
        return relax.Tuple([emit(reduce(x, axis)) for axis in axes for reduce in (R.max, R.min)])

    return relax_module([x], body)


@pytest.mark.parametrize(("axis", "is_taken"), [(None, True), (1, True), (0, False)])
def test_it_takes_reductions_along_the_last_axis(axis, is_taken):
    choices = fp8.explain(fp8.compile(extremes("int32", axis), HOPPER))
    assert [each.schedule == "cuda_extremes" for each in choices] == [is_taken] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_the_results_are_right(dtype):
    main = relax.VirtualMachine(fp8.compile(extremes(dtype, None, 1), "cuda"), tvm.cuda())["main"]
    for shape in ((1, 1), (3, 31), (70000, 33), (5, 40001)):
        x = np.random.default_rng(0).normal(-1e6, 1e5, shape).astype(dtype)
        expected = x.max(), x.min(), x.max(1), x.min(1)
        for got, each in zip(main(tvm.runtime.tensor(x, tvm.cuda())), expected, strict=True):
            np.testing.assert_array_equal(got.numpy(), each)
