import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FORMATS, assert_same_floats

import tvm_fp8 as fp8

LIKE_ML_DTYPES = [
    *map(fp8.get_format, FORMATS),
    fp8.Format("float8_e3m4", exponent_bits=3, mantissa_bits=4, bias=3, special="ieee"),
    fp8.Format("float8_e4m3fnuz", exponent_bits=4, mantissa_bits=3, bias=8, special="fnuz"),
    fp8.Format("float4_e2m1fn", exponent_bits=2, mantissa_bits=1, bias=1, special="finite"),
    fp8.Format("bfloat16", exponent_bits=8, mantissa_bits=7, bias=127, special="ieee"),
]
each_format = pytest.mark.parametrize("fmt", LIKE_ML_DTYPES, ids=lambda fmt: fmt.name)


@each_format
def test_limits_match_ml_dtypes(fmt):
    info = ml_dtypes.finfo(fmt.name)
    expected = info.bits, float(info.max), float(info.smallest_normal), float(info.smallest_subnormal)
    assert (fmt.bits, fmt.max, fmt.min_normal, fmt.min_subnormal) == expected


@each_format
def test_max_exact_integer_is_the_last_that_survives(fmt):
    integers = np.arange(fmt.max_exact_integer + 2, dtype=np.float32)
    survives = integers.astype(fmt.name).astype(np.float32) == integers
    assert survives[:-1].all() and not survives[-1]


@each_format
@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_code_decodes_as_in_ml_dtypes(fmt):
    codes = np.arange(1 << fmt.bits).astype(np.uint8 if fmt.bits <= 8 else np.uint16)
    assert_same_floats(fp8.decode(codes, fmt), codes.view(fmt.name))


@each_format
@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_float16_encodes_as_in_ml_dtypes_without_saturation(fmt):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = values[~np.isnan(values)] if fmt.special == "finite" else values
    assert_same_floats(fp8.encode(values, fmt, saturate=False).view(fmt.name), values.astype(fmt.name))


@pytest.mark.parametrize("name", FORMATS)
@given(st.floats(-1e5, 1e5) | st.floats(-0.02, 0.02) | st.floats())
def test_saturating_encode_matches_gfloat(name, value):
    info = {
        "float8_e4m3fn": gfloat.formats.format_info_ocp_e4m3,
        "float8_e5m2": gfloat.formats.format_info_ocp_e5m2,
    }
    assert_same_floats(
        fp8.decode(fp8.encode(value, name), name), gfloat.round_float(info[name], value, sat=True)
    )


def test_overflow_saturates_or_becomes_nan():
    values = [1000, 448, 464, 465, -1000]
    assert fp8.encode(values, "e4m3").tolist() == [0x7E, 0x7E, 0x7E, 0x7E, 0xFE]
    unsaturated = fp8.decode(fp8.encode(values, "e4m3", saturate=False), "e4m3")
    assert_same_floats(unsaturated, [np.nan, 448, 448, np.nan, np.nan])


def test_a_format_with_no_special_values_saturates_infinity_and_refuses_nan():
    e2m1 = LIKE_ML_DTYPES[4]
    assert fp8.decode(fp8.encode(np.inf, e2m1, saturate=False), e2m1) == 6
    with pytest.raises(ValueError, match="holds NaN"):
        fp8.encode([np.nan], e2m1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fp8.get_format("fp8"), ValueError, "unknown format 'fp8': use one of e4m3"),
        (lambda: fp8.decode([256], "e4m3"), ValueError, "between 0 and 255"),
        (lambda: fp8.decode([-1], "e4m3"), ValueError, "between 0 and 255"),
        (lambda: fp8.decode([1.0], "e4m3"), TypeError, "must be integers"),
        (lambda: fp8.encode([1j], "e4m3"), TypeError, "complex"),
        (
            lambda: fp8.Format("x", exponent_bits=9, mantissa_bits=9, bias=1, special="fn"),
            ValueError,
            "16 bits",
        ),
        (
            lambda: fp8.Format("x", exponent_bits=8, mantissa_bits=2, bias=1, special="fn"),
            ValueError,
            "float32",
        ),
        (
            lambda: fp8.Format("x", exponent_bits=4, mantissa_bits=3, bias=7, special="?"),
            ValueError,
            "special",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
