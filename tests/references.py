"""Formats to test, and what libraries that we did not write say about them."""

import gfloat
import ml_dtypes
import numpy as np
from gfloat.types import Domain
from hypothesis import assume
from hypothesis import strategies as st

import tvm_fp8 as fp8

SMALL = [
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3", "float8_e3m4", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    *("float8_e4m3b11fnuz", "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
]
IN_ML_DTYPES = [*SMALL, "float16", "bfloat16"]

E2M5 = fp8.Format("e2m5", exponent_bits=2, mantissa_bits=5, bias=1, special="fn")
UE5M3 = fp8.Format("ue5m3", exponent_bits=5, mantissa_bits=3, bias=15, special="fn", signed=False)
E5M6 = fp8.Format("e5m6", exponent_bits=5, mantissa_bits=6, bias=15, special="ieee")
# NormalFloat-4, from the QLoRA paper (Dettmers et al., 2023), to four places.
NF4 = fp8.Format(
    "nf4",
    values=[-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0,
            0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1],
)  # fmt: skip


def _posit(code):
    """An 8-bit posit with no exponent bits."""
    if code in (0, 128):
        return np.nan if code else 0
    if code > 128:
        return -_posit(256 - code)
    bits = f"{code:07b}"
    run = 7 - len(bits.lstrip(bits[0]))
    fraction = bits[run + 1 :]
    return 2.0 ** (run - 1 if bits[0] == "1" else -run) * (1 + int(fraction or "0", 2) / 2 ** len(fraction))


POSIT8 = fp8.Format("posit8", values=[_posit(code) for code in range(256)])
DATATYPES = [*map(fp8.get_format, [*SMALL, "tf32"]), E2M5, UE5M3, E5M6, NF4, POSIT8]


def name_of(value):
    return getattr(value, "name", str(value))


@st.composite
def layouts(draw):
    exponent_bits, special = draw(st.integers(1, 7)), draw(st.sampled_from(["ieee", "fn", "fnuz", "finite"]))
    fields = {
        "exponent_bits": exponent_bits,
        "mantissa_bits": draw(st.integers(1, 15 - exponent_bits)),
        "bias": 2 ** (exponent_bits - 1) + draw(st.integers(-9, 9)),
        "special": special,
        "signed": special == "fnuz" or draw(st.booleans()),
    }
    assume((exponent_bits, special) != (1, "ieee"))
    return fp8.Format("_".join(map(str, ["random", *fields.values()])).replace("-", "m"), **fields)


def as_gfloat(fmt):
    return gfloat.FormatInfo(
        fmt.name,
        fmt.bits,
        fmt.mantissa_bits + 1,
        bias=fmt.bias,
        is_signed=fmt.signed,
        domain=Domain.Extended if fmt.special == "ieee" else Domain.Finite,
        has_nz=fmt.signed and fmt.special != "fnuz",
        num_high_nans={"ieee": 2**fmt.mantissa_bits - 1, "fn": 1}.get(fmt.special, 0),
        has_subnormals=fmt.subnormals,
        is_twos_complement=False,
    )


def all_codes(fmt):
    return np.arange(1 << fmt.bits).astype(fmt.storage)


def decoded(codes, fmt):
    if fmt.name in IN_ML_DTYPES:
        return codes.view(fmt.name).astype(np.float32)
    if fmt.values:
        return np.array(fmt.values, np.float32)[codes]
    return gfloat.decode_ndarray(as_gfloat(fmt), codes.astype(np.int64)).astype(np.float32)


def rounded(values, fmt, mode=gfloat.RoundMode.TiesToEven):
    """The values after a saturating cast. Where a format has no NaN, that gives the largest value."""
    values = np.asarray(values).astype(np.float32)
    every = decoded(all_codes(fmt), fmt)
    finite = every[np.isfinite(every)]
    inside = np.where(np.isnan(values), finite.max(), values).clip(finite.min(), finite.max())
    if fmt.values:
        even_first = np.concatenate([every[::2], every[1::2]]).astype(np.float64)
        even_first = even_first[np.isfinite(even_first)]
        result = even_first[np.abs(inside[..., None] - even_first).argmin(-1)]
    elif fmt.name in IN_ML_DTYPES and mode == gfloat.RoundMode.TiesToEven:
        result = inside.astype(getattr(ml_dtypes, fmt.name, np.float16))
        if not fmt.subnormals:  # ml_dtypes rounds all of float32's subnormals up
            result[inside < 1.5 * 2.0**-127] = 2.0**-127
    else:
        result = gfloat.round_ndarray(as_gfloat(fmt), inside.astype(np.float64), mode, sat=True)
    result = result.astype(np.float32) if fmt.signed else np.abs(result.astype(np.float32))
    return np.where(np.isnan(values) & np.isnan(every).any(), np.nan, result)


def hard_values(fmt):
    """As float32: every float16 and bfloat16, each tie with its neighbours, the edges, and random bits."""
    halves = np.arange(1 << 16, dtype=np.uint16)
    points = np.unique(decoded(all_codes(fmt), fmt).astype(np.float64))
    points = points[np.isfinite(points)]
    beyond = points[-1] + (points[-1] - points[-2]) / 2
    ties = np.append((points[:-1] + points[1:]) / 2, [beyond, -beyond]).astype(np.float32)
    random = np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    parts = halves.view("float16"), halves.view("bfloat16"), points, ties, random, [1e-45, -1e-45, 3.4e38]
    neighbours = np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)
    return np.concatenate([np.asarray(part).astype(np.float32) for part in (*parts, *neighbours)])
