"""Small floats as datatypes in TE and TVMScript."""

import functools
import operator

import numpy as np
import pytest
import tvm
from references import DATATYPES, E2M5, E5M6, NF4, SMALL, all_codes, decoded, name_of, rounded
from support import assert_same_floats, elementwise, run_tir
from tvm import te, tirx
from tvm.script import tirx as T

import tvm_fp8 as fp8

E4M3, E5M2, FP4 = map(fp8.get_format, ("e4m3", "e5m2", "e2m1fn"))
each_kind = pytest.mark.parametrize("fmt", [E4M3, E5M2, FP4, E2M5, NF4], ids=name_of)


def all_pairs(fmt):
    return [grid.ravel().copy() for grid in np.meshgrid(all_codes(fmt), all_codes(fmt))]


@each_kind
@pytest.mark.parametrize("lanes", [1, 8])
def test_each_operation_computes_in_float32_and_rounds_once(fmt, lanes, target):
    a, b = all_pairs(fmt)
    x, y, half = decoded(a, fmt), decoded(b, fmt), fp8.const(0.5, fp8.register(fmt))
    numbers = [
        (operator.sub, x - y),
        (operator.mul, x * y),
        (tirx.Div, x / y),
        (lambda a, b: a * b + a, rounded(x * y, fmt) + x),
        (lambda a, b: a * half, x * rounded(0.5, fmt)),
        (lambda a, b: tirx.sqrt(a), np.sqrt(x)),
        (lambda a, b: tirx.floor(a), np.floor(x)),
        (lambda a, b: tirx.exp(a), np.exp(x.astype(np.float64))),
        (lambda a, b: fp8.apply(tirx.abs, a), np.abs(x)),
        (lambda a, b: fp8.apply(lambda p, q: 2 * p - q, a, b), 2 * x - y),
    ]
    exact = [
        (lambda a, b: tirx.Select(a > b, a, b), np.where(x > y, x, y)),
        (lambda a, b: tirx.if_then_else(a <= b, a, half), np.where(x <= y, x, rounded(0.5, fmt))),
    ]
    tests = [(tirx.EQ, x == y), (tirx.LT, x < y), (tirx.GE, x >= y), (tirx.NE, x != y)]
    extremes = [(tirx.max, np.maximum(x, y)), (tirx.min, np.minimum(x, y))]
    functions = [function for function, _ in (*numbers, *exact, *tests, *extremes)]
    results = iter(elementwise(functions, target, (fmt, a), (fmt, b), lanes=lanes))
    for _, expected in numbers:
        assert_same_floats(decoded(next(results), fmt), rounded(expected, fmt))
    for _, expected in exact:
        assert_same_floats(decoded(next(results), fmt), expected)
    for _, expected in tests:
        np.testing.assert_array_equal(next(results), expected)
    for _, expected in extremes:
        np.testing.assert_array_equal(decoded(next(results), fmt), rounded(expected, fmt))


@pytest.mark.parametrize("fmt", [E4M3, fp8.get_format("e4m3fnuz"), E2M5, E5M6, NF4], ids=name_of)
def test_reductions_and_matmul_round_at_each_step_in_order(fmt, target):
    dtype, random = fp8.register(fmt), np.random.default_rng(0)
    codes = [fp8.encode(random.standard_normal(shape) / 2, fmt) for shape in ((5, 300), (300, 7))]
    a, b = te.placeholder((5, 300), dtype), te.placeholder((300, 7), dtype)
    x, y = (decoded(each, fmt) for each in codes)

    def reduced(reducer, term):
        k = te.reduce_axis((0, 300))
        out = te.compute((5, 7), lambda i, j: reducer(term(a[i, k], b[k, j]), axis=k))
        return decoded(run_tir(fp8.compile([a, b, out], target), target, codes, (5, 7), fmt.storage), fmt)

    products = rounded(x.T[:, :, None] * y[:, None, :], fmt)
    total = functools.reduce(lambda total, term: rounded(total + term, fmt), products)
    np.testing.assert_array_equal(reduced(fp8.sum, operator.mul), total)
    np.testing.assert_array_equal(reduced(fp8.max, operator.mul), products.max(0))
    np.testing.assert_array_equal(reduced(fp8.min, operator.mul), products.min(0))


@pytest.mark.parametrize("fmt", [E4M3, FP4, E2M5], ids=name_of)
def test_tvmscript_with_vectors_and_temporaries(fmt, target):
    dtype = fp8.register(fmt)
    blocks = functools.partial(T.thread_binding, thread="blockIdx.x") if target == "cuda" else T.parallel

    @T.prim_func(s_tir=True)
    def twice(a: T.Buffer((256,), dtype), out: T.Buffer((256,), dtype)):
        for i in blocks(16):
            held = T.sblock_alloc_buffer((16,), dtype, scope="local")
            held[T.Ramp(0, 1, 16)] = a[T.Ramp(i * 16, 1, 16)]
            out[T.Ramp(i * 16, 1, 16)] = held[T.Ramp(0, 1, 16)] + held[T.Ramp(0, 1, 16)]

    codes = np.resize(all_codes(fmt), 256)
    got = run_tir(fp8.compile(twice, target), target, [codes], (256,), "uint8")
    assert_same_floats(decoded(got, fmt), rounded(2 * decoded(codes, fmt), fmt))


@pytest.mark.parametrize("fmt", [E4M3, E2M5], ids=name_of)
def test_a_chain_of_a_hundred_operations(fmt, target):
    def chain(x, step):
        return functools.reduce(lambda total, i: step(total * x if i % 2 else total + x), range(100), x)

    (got,) = elementwise([lambda x: chain(x, lambda value: value)], target, (fmt, all_codes(fmt)))
    assert_same_floats(
        decoded(got, fmt), chain(decoded(all_codes(fmt), fmt), lambda value: rounded(value, fmt))
    )


def test_a_chain_that_reads_each_stage_twice(target):
    x = stage = te.placeholder((256,), fp8.register(E2M5))
    values = expected = decoded(all_codes(E2M5), E2M5)
    for _ in range(50):
        stage = te.compute((256,), lambda i: x[i] - stage[i] * stage[i])  # noqa: B023
        expected = rounded(values - rounded(expected * expected, E2M5), E2M5)
    got = run_tir(fp8.compile([x, stage], target), target, [all_codes(E2M5)], (256,), "uint8")
    assert_same_floats(decoded(got, E2M5), expected)


@pytest.mark.parametrize("name", SMALL)
def test_tvms_own_reductions(name):
    values = np.array([0.5, 1, 2, 4] if name == "float8_e8m0fnu" else [-0.5, -1, -2, -4], name)
    x, k = te.placeholder((4,), name), te.reduce_axis((0, 4))
    for reducer, expected in ((te.max, values.astype("f4").max()), (te.min, values.astype("f4").min())):
        out = np.zeros(1, name)
        fp8.compile([x, te.compute((1,), lambda i: reducer(x[k], k))], "llvm")(values, out)  # noqa: B023
        assert out.astype("f4") == expected


def test_constants_in_every_format():
    cases = [(fmt, value) for fmt in DATATYPES for value in (-np.inf, -0.3, 0.0, 1.3, np.inf)]
    functions = [lambda _, f=fmt, v=value: fp8.const(v, fp8.register(f)) for fmt, value in cases]
    for (fmt, value), got in zip(cases, elementwise(functions, "llvm", np.zeros(1, "f4")), strict=True):
        assert_same_floats(decoded(got, fmt), rounded(np.float32([value]), fmt))


def test_a_maximum_from_an_ambiguous_zero_is_refused():
    @T.prim_func(s_tir=True)
    def largest(x: T.Buffer((4,), "float8_e4m3fnuz"), out: T.Buffer((1,), "float8_e4m3fnuz")):
        out[0] = T.min_value("float8_e4m3fnuz")
        for i in range(4):
            out[0] = T.max(out[0], x[i])

    with pytest.raises(ValueError, match=r"starts from 0.*inf, dtype\)$"):
        fp8.compile(largest, "llvm")


def test_scheduling_does_not_simplify_a_rounding_away(target):
    x, y = (te.placeholder((16,), "float8_e4m3fn") for _ in range(2))
    total = te.compute((16,), lambda i: x[i] + y[i])
    executable = fp8.compile([x, y, te.compute((16,), lambda i: total[i] - y[i])], target)
    inputs = [np.full(16, value, "float8_e4m3fn") for value in (1, 64)]
    assert not run_tir(executable, target, inputs, (16,), "uint8").any()  # 64 + 1 rounds to 64


def test_padding_does_not_read_outside_the_input(target):
    x = te.placeholder((4,), "float8_e4m3fnuz")
    far = 2**28
    out = te.compute((8,), lambda i: tirx.if_then_else(i < 4, x[i + i // 4 * far].astype("float32"), -1.0))
    got = run_tir(fp8.compile([x, out], target), target, [np.ones(4, "float8_e4m3fnuz")], (8,), "float32")
    assert got.tolist() == [1] * 4 + [-1] * 4


def test_registering_gives_the_dtype_and_makes_the_name_known():
    assert [fp8.register(fmt) for fmt in (E2M5, E2M5, E5M6, "e4m3")] == [
        *("custom[e2m5]8", "custom[e2m5]8", "custom[e5m6]16", "float8_e4m3fn")
    ]
    assert fp8.get_format("e2m5") == E2M5


def compile_on(dtype, function):
    x = te.placeholder((4,), dtype)
    return fp8.compile([x, te.compute((4,), lambda i: function(x[i].asobject()))], "llvm")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fp8.register(fp8.Format("e2m5", values=[0, 1])), ValueError, "taken by another format"),
        (lambda: fp8.register(fp8.Format("e4m3", values=[0, 1])), ValueError, "taken by another format"),
        (lambda: tvm.DataType("custom[never]8"), ValueError, "pass its Format to tvm_fp8.register"),
        (lambda: compile_on("custom[e2m5]16", lambda x: x + x), ValueError, "wrong width"),
        (
            lambda: compile_on("custom[e2m5]8", lambda x: tirx.call_extern("custom[e2m5]8", "f", x)),
            ValueError,
            "call_extern cannot be lowered for e2m5",
        ),
        (
            lambda: fp8.compile(tirx.PrimFunc([tirx.Var("s", "float8_e5m2")], tirx.Evaluate(0)), "llvm"),
            ValueError,
            "s is a scalar of float8_e5m2",
        ),
        (lambda: fp8.const(1, "float32"), TypeError, "use TVM's own"),
        (lambda: fp8.const(np.nan, "float4_e2m1fn"), ValueError, "NaN"),
        (lambda: fp8.apply(tirx.abs, tirx.const(1.0)), TypeError, "one small-float dtype"),
    ],
)
def test_bad_input_is_named(call, error, message):
    fp8.register(E2M5)
    with pytest.raises(error, match=message):
        call()
