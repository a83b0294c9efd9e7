import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from references import IN_ML_DTYPES, NF4, POSIT8, as_gfloat, layouts

import tvm_fp8 as fp8


@pytest.mark.parametrize("name", IN_ML_DTYPES)
def test_limits_match_ml_dtypes(name):
    fmt, info = fp8.get_format(name), ml_dtypes.finfo(name)
    expected = info.bits, float(info.max), float(info.smallest_normal), float(info.smallest_subnormal)
    assert (fmt.bits, fmt.max, fmt.min_normal, fmt.min_subnormal) == expected
    integers = np.arange(1, fmt.max_exact_integer + 2, dtype=np.float32)
    survives = integers.astype(name).astype(np.float32) == integers
    assert survives[:-1].all() and not survives[-1]


@given(layouts())
def test_limits_of_random_formats_match_gfloat(fmt):
    info = as_gfloat(fmt)
    assert (fmt.max, fmt.min_normal, fmt.min_subnormal) == (info.max, info.smallest_normal, info.smallest)


def test_how_far_integers_survive():
    formats = [*map(fp8.get_format, ("e4m3", "float16", "tf32")), NF4, POSIT8]
    assert [fmt.max_exact_integer for fmt in formats] == [16, 2048, 2048, 1, 8]


def test_short_names():
    names = [fp8.get_format(name).name for name in ("e4m3", "float8_e4m3", "e2m1fn", "e4m3fnuz")]
    assert names == ["float8_e4m3fn", "float8_e4m3", "float4_e2m1fn", "float8_e4m3fnuz"]


LAYOUT = {"name": "x", "exponent_bits": 4, "mantissa_bits": 3, "bias": 7, "special": "fn"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (LAYOUT | {"name": "a b"}, "must be an identifier"),
        (LAYOUT | {"name": "x); system("}, "must be an identifier"),
        (LAYOUT | {"name": "é"}, "must be an identifier"),
        (LAYOUT | {"mantissa_bits": 12}, "17 bits, and the limit is 16"),
        (LAYOUT | {"exponent_bits": 10**9}, "the limit is 16"),
        (LAYOUT | {"exponent_bits": 0}, "needs an exponent bit"),
        (LAYOUT | {"exponent_bits": 8}, "within float32's"),
        (LAYOUT | {"bias": 1.5}, "must be integers"),
        (LAYOUT | {"special": "?"}, "special must be"),
        (LAYOUT | {"special": "ieee", "mantissa_bits": 0}, "tell NaN from infinity"),
        (LAYOUT | {"special": "ieee", "exponent_bits": 1}, "no exponent for normal numbers"),
        (LAYOUT | {"special": "fnuz", "signed": False}, "negative zero"),
        (LAYOUT | {"values": [0, 1]}, "not both"),
        ({"name": "x", "values": range(257)}, "2 to 256 values, not 257"),
        ({"name": "x", "values": [-1, 0]}, "no positive number"),
        ({"name": "x", "values": [[0, 1]]}, "flat list"),
    ],
)
def test_an_impossible_format_is_named(fields, message):
    with pytest.raises(ValueError, match=message):
        fp8.Format(**fields)
