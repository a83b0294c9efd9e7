import numpy as np
import pytest
from support import HOPPER, run_tir
from tvm import te
from tvm.s_tir import dlight
from tvm.target import Target

import tvm_fp8 as fp8
from tvm_fp8.schedules.rules.apply import apply_rules

SIZES = {"b": 2, "c": 4, "d": 3, "k": 64}
OUT_OF_ORDER = ["bck,ck->bc", "cbk,k->bc", "bck,bk->cb", "bcdk,bdk->bcd"]
IN_ORDER = ["ck,k->c", "bck,bk->bc", "bck,k->bc"]


def product(equation):
    *operands, result = equation.replace("->", ",").split(",")
    a, b = (te.placeholder([SIZES[axis] for axis in each]) for each in operands)
    k = te.reduce_axis((0, SIZES["k"]))

    def element(*at):
        named = dict(zip(result, at, strict=True), k=k)
        return te.sum(a(*map(named.get, operands[0])) * b(*map(named.get, operands[1])), k)

    return te.create_prim_func([a, b, te.compute([SIZES[axis] for axis in result], element)])


def test_stock_dlight_takes_a_product_whose_axes_are_out_of_order():
    assert dlight.gpu.GEMV().apply(product(OUT_OF_ORDER[0]), Target(HOPPER), False) is not None


@pytest.mark.parametrize("equation", OUT_OF_ORDER + IN_ORDER)
def test_we_give_it_only_those_in_order(equation):
    _, (choice,) = apply_rules(product(equation), Target(HOPPER))
    assert (choice.schedule == "dlight GEMV") == (equation in IN_ORDER)


@pytest.mark.gpu
@pytest.mark.parametrize("equation", OUT_OF_ORDER + IN_ORDER)
def test_each_is_right_on_a_gpu(equation):
    random, operands = np.random.default_rng(0), equation.partition("->")[0].split(",")
    inputs = [random.integers(-3, 4, [SIZES[axis] for axis in each]).astype("f4") for each in operands]
    expected = np.einsum(equation, *inputs)
    got = run_tir(fp8.compile(product(equation), "cuda"), "cuda", inputs, expected.shape, "float32")
    np.testing.assert_array_equal(got, expected)
