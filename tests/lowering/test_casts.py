"""Compiled casts and sums, exhaustively, in every format."""

import numpy as np
import pytest
from hypothesis import given, settings
from references import DATATYPES, E2M5, NF4, all_codes, decoded, hard_values, layouts, name_of, rounded
from support import assert_same_floats, elementwise

import tvm_fp8 as fp8

E4M3, E5M2, FP4 = map(fp8.get_format, ("e4m3", "e5m2", "e2m1fn"))


def check_everything(fmt, target, lanes):
    """Decodes every code, encodes from three types, and adds all pairs (or a sample, past 8 bits)."""
    dtype, codes, wide = fp8.register(fmt), all_codes(fmt), hard_values(fmt)
    size = -(-max(len(wide), len(codes)) // 1024) * 1024
    halves, wide, a = (np.resize(each, size) for each in (np.arange(1 << 16, dtype=np.uint16), wide, codes))
    b = (
        np.resize(codes.repeat(len(codes)), size)
        if fmt.bits <= 8
        else np.random.default_rng(0).permutation(a)
    )
    floats = wide, halves.view("float16"), halves.view("bfloat16")
    functions = [
        lambda a, *_: a.astype("float32"),
        lambda a, b, *_: a + b,
        *(lambda *inputs, index=index: inputs[index].astype(dtype) for index in (2, 3, 4)),
    ]
    values, *results = elementwise(functions, target, (fmt, a), (fmt, b), *floats, lanes=lanes)
    assert_same_floats(values, decoded(a, fmt))
    for got, exact in zip(results, (decoded(a, fmt) + decoded(b, fmt), *floats), strict=True):
        assert_same_floats(decoded(got, fmt), rounded(exact, fmt))


@pytest.mark.parametrize("lanes", [1, 16])
@pytest.mark.parametrize("fmt", DATATYPES, ids=name_of)
def test_no_wrong_code(fmt, lanes, target):
    check_everything(fmt, target, lanes)


@settings(max_examples=10)
@given(layouts())
def test_no_wrong_code_in_random_formats(target, fmt):
    check_everything(fmt, target, lanes=4)


@pytest.mark.gpu
@pytest.mark.parametrize("fmt", [E4M3, E5M2, NF4], ids=name_of)
def test_no_wrong_code_under_nvcc(fmt, monkeypatch):
    monkeypatch.setenv("TVM_CUDA_COMPILE_MODE", "nvcc")
    check_everything(fmt, "cuda", lanes=1)


@pytest.mark.parametrize(("fmt", "lanes"), [(E4M3, 1), (E5M2, 2), (FP4, 4), (E2M5, 8), (NF4, 1)], ids=name_of)
def test_casts_to_the_usual_types_and_to_each_other(fmt, lanes, target):
    codes = all_codes(fmt)
    others, usual = [E4M3, E2M5, NF4], ["float16", "bfloat16", "float64", "int32", "bool"]
    functions = [lambda x, dtype=dtype: x.astype(dtype) for dtype in (*usual, *map(fp8.register, others))]
    results, values = elementwise(functions, target, (fmt, codes), lanes=lanes), decoded(codes, fmt)
    for got, dtype in zip(results, usual, strict=False):
        defined = np.isfinite(values) | ("float" in dtype)
        assert_same_floats(got[defined], values.astype(dtype)[defined])
    for got, other in zip(results[len(usual) :], others, strict=True):
        assert_same_floats(decoded(got, other), values if other == fmt else rounded(values, other))


@pytest.mark.parametrize("fmt", [E4M3, E5M2, E2M5], ids=name_of)
def test_float64_and_integers_are_rounded_once(fmt, target):
    points = np.unique(decoded(all_codes(fmt), fmt).astype(np.float64))
    points = points[np.isfinite(points)]
    ties = (points[:-1] + points[1:]) / 2
    doubles = np.concatenate([np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf), [1e300, np.nan]])
    integers, dtype = np.arange(len(doubles), dtype=np.int32) * 3 - 600, fp8.register(fmt)
    got = elementwise([lambda x, _: x.astype(dtype), lambda _, n: n.astype(dtype)], target, doubles, integers)
    np.testing.assert_array_equal(decoded(got[0], fmt), [*points[:-1], *points[1:], points[-1], np.nan])
    assert_same_floats(decoded(got[1], fmt), rounded(integers, fmt))


def test_e5m2_zeros_and_subnormals_survive_a_round_trip(target):
    codes = np.array([0x00, 0x80, 1, 2, 3, 4], np.uint8)
    (values,) = elementwise([lambda x: x.astype("float32")], target, codes.view("float8_e5m2"))
    assert_same_floats(values, [0.0, -0.0, 2**-16, 2**-15, 3 * 2**-16, 2**-14])
    assert elementwise([lambda x: x.astype("float8_e5m2")], target, values)[0].tolist() == codes.tolist()


@pytest.mark.parametrize("fmt", [FP4, NF4], ids=name_of)
def test_two_codes_packed_in_a_byte_are_no_number(fmt):
    packed = np.array([0x21, 0x10], np.uint8)
    assert np.isnan(elementwise([lambda x: x.astype("float32")], "llvm", (fmt, packed))).all()
