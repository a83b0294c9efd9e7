import subprocess

import gfloat
import numpy as np
import pytest
from hypothesis import given
from references import (
    DATATYPES,
    IN_ML_DTYPES,
    NF4,
    all_codes,
    decoded,
    hard_values,
    layouts,
    name_of,
    rounded,
)
from support import assert_same_floats

import tvm_fp8 as fp8
from tvm_fp8.compat.cuda_compiler import CUTLASS, include_folders


def round_trip(values, fmt, **options):
    return fp8.decode(fp8.encode(values, fmt, **options), fmt)


def encodable(fmt):
    values = hard_values(fmt)
    return values[~np.isnan(values)] if fmt._nan_code is None else values


@pytest.mark.parametrize("fmt", [*DATATYPES, *map(fp8.get_format, ("float16", "bfloat16"))], ids=name_of)
def test_every_code_and_every_hard_value(fmt):
    assert_same_floats(fp8.decode(all_codes(fmt), fmt), decoded(all_codes(fmt), fmt))
    assert_same_floats(round_trip(encodable(fmt), fmt), rounded(encodable(fmt), fmt))


@pytest.mark.parametrize("name", IN_ML_DTYPES)
def test_without_saturation_casts_are_those_of_ml_dtypes(name):
    values = encodable(fp8.get_format(name))
    if name == "float8_e8m0fnu":  # see `rounded`
        values = values[~((values > 0) & (values < 2.0**-126))]
    assert_same_floats(fp8.encode(values, name, saturate=False).view(name), values.astype(name))


@given(layouts())
def test_random_formats_match_gfloat(fmt):
    values = encodable(fmt)
    assert_same_floats(fp8.decode(all_codes(fmt), fmt), decoded(all_codes(fmt), fmt))
    assert_same_floats(round_trip(values, fmt), rounded(values, fmt))
    toward_zero = rounded(values, fmt, gfloat.RoundMode.TowardZero)
    assert_same_floats(round_trip(values, fmt, rounding="toward_zero"), toward_zero)


CUTLASS_PROGRAM = """
#include <cstdio>
#include <cutlass/numeric_types.h>
int main() {
  for (float pair[2]; fread(pair, sizeof pair, 1, stdin);) {
    cutlass::TYPE a(pair[0]), b(pair[1]);
    float results[] = {float(a), float(cutlass::TYPE(a + b))};
    fwrite(results, sizeof results, 1, stdout);
  }
}
"""


@pytest.mark.parametrize("name", ["e4m3", "e5m2", "e2m3fn", "e3m2fn", "e2m1fn"])
def test_casts_and_sums_match_cutlass_on_the_host(name, tmp_path):
    fmt, includes = fp8.get_format(name), [f"-I{folder}" for folder in (CUTLASS, *include_folders())]
    command = [
        "g++",
        "-std=c++17",
        "-w",
        f"-DTYPE=float_{name[:4]}_t",
        *includes,
        "-xc++",
        "-",
        "-o",
        tmp_path / "a",
    ]
    subprocess.run(command, input=CUTLASS_PROGRAM.encode(), check=True)
    every = decoded(all_codes(fmt), fmt)
    a = np.concatenate([encodable(fmt), every.repeat(len(every))])
    b = np.concatenate([np.zeros_like(encodable(fmt)), np.tile(every, len(every))])
    output = subprocess.run(
        tmp_path / "a", input=np.stack([a, b], 1).tobytes(), capture_output=True, check=True
    )
    cast, total = np.frombuffer(output.stdout, np.float32).reshape(-1, 2).T
    assert_same_floats(round_trip(a, fmt), cast)
    assert_same_floats(round_trip(round_trip(a, fmt) + round_trip(b, fmt), fmt), total)


def test_overflow_saturates_or_becomes_nan():
    values = [1000, 448, 464, 465, -1000]
    assert fp8.encode(values, "e4m3").tolist() == [0x7E, 0x7E, 0x7E, 0x7E, 0xFE]
    assert_same_floats(round_trip(values, "e4m3", saturate=False), [np.nan, 448, 448, np.nan, np.nan])


def test_a_format_with_no_special_values_saturates_infinity_and_refuses_nan():
    assert round_trip(np.inf, "float4_e2m1fn", saturate=False) == 6
    with pytest.raises(ValueError, match="holds NaN"):
        fp8.encode([np.nan], "float4_e2m1fn")


@pytest.mark.parametrize(
    ("fmt", "value"), [("e4m3", 1.03), ("e4m3", -0.0005), (NF4, 0.3), (NF4, -0.9)], ids=name_of
)
def test_stochastic_rounding_is_unbiased_and_repeatable(fmt, value):
    first, again, other = (
        round_trip(np.full(100_000, value), fmt, rounding="stochastic", seed=s) for s in (0, 0, 1)
    )
    below, above = np.unique(first)
    assert below < value < above and abs(first.mean(dtype=np.float64) - value) < (above - below) / 100
    assert (first == again).all() and (first != other).any()
    assert (round_trip(first, fmt, rounding="stochastic", seed=2) == first).all()


def test_a_table_rounds_toward_zero_and_keeps_its_infinity():
    table = fp8.Format("table", values=[0, 1, 3, -2, np.inf, np.nan])
    assert round_trip([2.9, -1.9, 9, -9], table, rounding="toward_zero").tolist() == [1, 0, 3, -2]
    assert_same_floats(round_trip([np.inf, -np.inf], table, saturate=False), [np.inf, np.nan])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fp8.get_format("fp8"), ValueError, "unknown format 'fp8': use one of e4m3"),
        (lambda: fp8.decode([256], "e4m3"), ValueError, "between 0 and 255"),
        (lambda: fp8.decode([-1], "e4m3"), ValueError, "between 0 and 255"),
        (lambda: fp8.decode([16], NF4), ValueError, "between 0 and 15"),
        (lambda: fp8.decode([1.0], "e4m3"), TypeError, "must be integers"),
        (lambda: fp8.encode([1j], "e4m3"), TypeError, "complex"),
        (lambda: fp8.encode(1, "e4m3", rounding="up"), ValueError, "rounding must be"),
        (lambda: fp8.encode(1, "e4m3", rounding="stochastic"), ValueError, "needs a seed"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
