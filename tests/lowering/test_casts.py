import ml_dtypes
import numpy as np
import pytest
import tvm
from support import FORMATS, assert_same_floats, run_tir
from tvm import s_tir, te, tirx

import tvm_fp8 as fp8

pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
each_format = pytest.mark.parametrize("name", FORMATS)


def elementwise(function, target, *inputs, lanes=1):
    tensors = [te.placeholder(array.shape, array.dtype.name) for array in inputs]
    out = te.compute(inputs[0].shape, lambda i: function(*(tensor[i] for tensor in tensors)), "out")
    schedule = s_tir.Schedule(te.create_prim_func([*tensors, out]))
    if lanes > 1:
        outer, inner = schedule.split(schedule.get_loops(schedule.get_sblock("out"))[0], [None, lanes])
        schedule.vectorize(inner)
        if target == "cuda":
            schedule.bind(outer, "blockIdx.x")
    return run_tir(fp8.compile(schedule.mod, target), target, inputs, inputs[0].shape, str(out.dtype))


def all_codes(name):
    return np.arange(256, dtype=np.uint8).view(name)


def saturated(values, name):
    limit = float(ml_dtypes.finfo(name).max)
    return np.clip(values.astype(np.float32), -limit, limit).astype(name)


@each_format
@pytest.mark.parametrize(
    ("dtype", "lanes"), [("float32", 1), ("float32", 16), ("float16", 4), ("bfloat16", 1)]
)
def test_every_code_decodes(name, dtype, lanes, target):
    codes = all_codes(name)
    assert_same_floats(elementwise(lambda x: x.astype(dtype), target, codes, lanes=lanes), codes)


@each_format
@pytest.mark.parametrize(
    ("dtype", "lanes"), [("float16", 1), ("float16", 8), ("bfloat16", 1), ("bfloat16", 16)]
)
def test_every_16_bit_float_encodes(name, dtype, lanes, target):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    assert_same_floats(
        elementwise(lambda x: x.astype(name), target, values, lanes=lanes), saturated(values, name)
    )


def neighbours_of_ties(name, dtype):
    finite = np.unique(all_codes(name).astype(dtype))
    finite = finite[np.isfinite(finite)]
    ties = (finite[:-1] + finite[1:]) / 2
    return finite, np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)


@each_format
def test_float32_ties_edges_and_random_bits_encode(name, target):
    random = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    edges = np.array([0, -0.0, 1e-45, 1000, 448, 464, 465, -1000, 61440, np.inf, -np.inf, np.nan], np.float32)
    values = np.concatenate([*neighbours_of_ties(name, np.float32), edges, random])
    assert_same_floats(elementwise(lambda x: x.astype(name), target, values), saturated(values, name))


@each_format
def test_float64_is_rounded_once(name, target):
    finite, below, _, above = neighbours_of_ties(name, np.float64)
    got = elementwise(lambda x: x.astype(name), target, np.concatenate([below, above, [1e300, np.nan]]))
    np.testing.assert_array_equal(got.astype(np.float64), [*finite[:-1], *finite[1:], finite[-1], np.nan])


def test_e5m2_zeros_and_subnormals_survive_a_round_trip(target):
    codes = np.array([0x00, 0x80, 1, 2, 3, 4], np.uint8).view("float8_e5m2")
    values = elementwise(lambda x: x.astype("float32"), target, codes)
    assert_same_floats(values, [0.0, -0.0, 2**-16, 2**-15, 3 * 2**-16, 2**-14])
    assert elementwise(lambda x: x.astype("float8_e5m2"), target, values).tobytes() == codes.tobytes()


def test_casts_between_the_formats_and_from_integers(target):
    codes, integers = all_codes("float8_e5m2"), np.arange(-600, 600, dtype=np.int32)
    for values in (codes, integers):
        got = elementwise(lambda x: x.astype("float8_e4m3fn"), target, values)
        assert_same_floats(got, saturated(values, "float8_e4m3fn"))


@each_format
def test_each_operation_rounds_once(name, target):
    a, b = (grid.ravel().copy() for grid in np.meshgrid(all_codes(name), all_codes(name)))
    product = saturated(a.astype(np.float32) * b.astype(np.float32), name)
    expected = saturated(product.astype(np.float32) + a.astype(np.float32), name)
    assert_same_floats(elementwise(lambda x, y: x * y + x, target, a, b, lanes=4), expected)


@each_format
@pytest.mark.parametrize("select", [tirx.Select, tirx.if_then_else])
def test_constants_comparisons_and_math(name, select, target):
    codes, zero = all_codes(name), tirx.const(0, name)
    got = elementwise(lambda x: select(x > zero, tirx.sqrt(x), tirx.const(1.5, name)), target, codes)
    values = codes.astype(np.float32)
    assert_same_floats(got, saturated(np.where(values > 0, np.sqrt(values), 1.5), name))


def test_a_long_chain_of_operations_compiles():
    def chain(x):
        total = x
        for _ in range(24):
            total = total + x
        return total

    assert elementwise(chain, "llvm", np.ones(4, "float8_e4m3fn")).tolist() == [16] * 4  # 16 + 1 rounds to 16


def test_padding_does_not_read_outside_the_input(target):
    x = te.placeholder((4,), "float8_e4m3fn")
    far = 2**28
    out = te.compute((8,), lambda i: tirx.if_then_else(i < 4, x[i + i // 4 * far].astype("float32"), -1.0))
    got = run_tir(fp8.compile([x, out], target), target, [np.ones(4, "float8_e4m3fn")], (8,), "float32")
    assert got.tolist() == [1] * 4 + [-1] * 4


def test_the_parameter_is_still_checked_against_its_format():
    x = te.placeholder((4,), "float8_e4m3fn")
    executable = fp8.compile([x, te.compute((4,), lambda i: x[i].astype("float32"))], "llvm")
    with pytest.raises(TypeError, match="float8_e4m3fn"):
        run_tir(executable, "llvm", [np.ones(4, "float8_e5m2")], (4,), "float32")


def test_other_small_floats_are_refused():
    x = te.placeholder((4,), "float8_e4m3fnuz")
    with pytest.raises(ValueError, match="float8_e4m3fnuz cannot be compiled"):
        fp8.compile([x, te.compute((4,), lambda i: x[i].astype("float32"))], "llvm")


def test_plain_tvm_compile_is_unchanged():
    x = te.placeholder((1,), "float8_e4m3fn")
    stock = tvm.compile(te.create_prim_func([x, te.compute((1,), lambda i: x[i].astype("float32"))]), "llvm")
    assert (
        run_tir(stock, "llvm", [np.zeros(1, "float8_e4m3fn")], (1,), "float32") == 2**-7
    )  # stock TVM's fault
