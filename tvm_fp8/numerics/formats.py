"""Small number formats as frozen data. Every limit is derived from the bit layout or the table."""

import math
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

import numpy as np

Special = Literal["ieee", "fn", "fnuz", "finite"]


@dataclass(frozen=True)
class Format:
    """A floating-point layout of up to 16 bits, or a table of up to 256 `values`, one for each code.

    `special` says which codes of a layout are not numbers:

    - "ieee": the top exponent holds infinity and the NaNs.
    - "fn": no infinity; the codes with every exponent and mantissa bit set are NaN.
    - "fnuz": no infinity and no negative zero, whose code is the only NaN.
    - "finite": every code is a number.

    `subnormals=False` is for pure powers of two, such as e8m0, which have no zero.
    """

    name: str
    _: KW_ONLY
    exponent_bits: int = 0
    mantissa_bits: int = 0
    bias: int = 0
    special: Special = "finite"
    signed: bool = True
    subnormals: bool = True
    values: Sequence[float] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z_]\w*", self.name, re.ASCII):
            raise ValueError(f"a format's name must be an identifier, such as 'e2m5', not {self.name!r}")
        with np.errstate(over="ignore"):
            table = np.asarray(self.values, np.float32)
        if table.ndim != 1:
            raise ValueError(f"format {self.name!r} is impossible: its values must be a flat list")
        # One NaN object for all, so that equal tables compare equal.
        object.__setattr__(self, "values", tuple(math.nan if v != v else v for v in table.tolist()))
        if problem := self._table_problem() if self.values else self._layout_problem():
            raise ValueError(f"format {self.name!r} is impossible: {problem}")
        if self.values:
            object.__setattr__(self, "signed", any(value < 0 for value in self.values))

    def _table_problem(self) -> str:
        if self.exponent_bits or self.mantissa_bits or self.bias or self.special != "finite":
            return "give either values or a bit layout, not both"
        if not 2 <= len(self.values) <= 256:
            return f"a table holds 2 to 256 values, not {len(self.values)}"
        return "" if any(0 < value < math.inf for value in self.values) else "it has no positive number"

    def _layout_problem(self) -> str:
        if not all(type(n) is int for n in (self.exponent_bits, self.mantissa_bits, self.bias)):
            return "exponent_bits, mantissa_bits and bias must be integers"
        if self.special not in get_args(Special):
            return f"special must be one of {get_args(Special)}, not {self.special!r}"
        if self.exponent_bits < 1 or self.mantissa_bits < 0:
            return "it needs an exponent bit, or else a table of values"
        if self.bits > 16 and (self.name, self.bits) != ("tf32", 19):
            return f"it has {self.bits} bits, and the limit is 16"
        if self.special == "ieee" and self.mantissa_bits == 0:
            return "'ieee' needs a mantissa bit to tell NaN from infinity"
        if self.special == "fnuz" and not (self.signed and self.subnormals):
            return "'fnuz' takes the code of negative zero for NaN, and this format has none"
        if not self.subnormals and self.mantissa_bits:
            return "only a format with no mantissa bits can do without subnormals"
        if self._max_code >> self.mantissa_bits == 0:
            return "its special values leave no exponent for normal numbers"
        top_exponent = (self._max_code >> self.mantissa_bits) - self.bias
        if top_exponent > 127 or not -100 <= self.bias <= 127:
            return "its range must lie within float32's, with a bias from -100 to 127"
        return ""

    @property
    def bits(self) -> int:
        if self.values:
            return (len(self.values) - 1).bit_length()
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def max(self) -> float:
        """The largest finite value."""
        if self.values:
            return max(filter(math.isfinite, self.values))
        exponent, mantissa = divmod(self._max_code, 1 << self.mantissa_bits)
        return math.ldexp((1 << self.mantissa_bits) + mantissa, exponent - self.bias - self.mantissa_bits)

    @property
    def min_normal(self) -> float:
        if self.values:
            return min(value for value in self.values if value > 0)
        return math.ldexp(1, self.subnormals - self.bias)

    @property
    def min_subnormal(self) -> float:
        return math.ldexp(self.min_normal, -self.mantissa_bits)

    @property
    def max_exact_integer(self) -> int:
        """The largest n for which the format holds every integer from 1 to n."""
        if self.values:
            return next(n for n in range(len(self.values) + 1) if n + 1 not in self.values)
        return 0 if self.min_subnormal > 1 else min(2 << self.mantissa_bits, int(self.max))

    @property
    def storage(self) -> str:
        """The unsigned integer type that holds one code."""
        return f"uint{next(width for width in (8, 16, 32) if self.bits <= width)}"

    @property
    def _sign_bit(self) -> int:
        """The bit above a layout's exponent, which only a signed format uses."""
        return 1 << (self.exponent_bits + self.mantissa_bits)

    @property
    def _max_code(self) -> int:
        """The code of a layout's `max`."""
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1}.get(self.special, 0)
        return self._sign_bit - 1 - reserved

    @property
    def _nan_code(self) -> int | None:
        """The code that NaN is encoded as, its sign aside."""
        if self.values:
            return self.values.index(math.nan) if math.nan in self.values else None
        return {"fnuz": self._sign_bit, "finite": None}.get(self.special, self._sign_bit - 1)


def _layout(name: str, exponent_bits: int, mantissa_bits: int, bias: int, special: Special) -> Format:
    return Format(name, exponent_bits=exponent_bits, mantissa_bits=mantissa_bits, bias=bias, special=special)


E4M3 = _layout("float8_e4m3fn", 4, 3, 7, "fn")
E5M2 = _layout("float8_e5m2", 5, 2, 15, "ieee")
E2M1 = _layout("float4_e2m1fn", 2, 1, 1, "finite")
E8M0 = Format("float8_e8m0fnu", exponent_bits=8, bias=127, special="fn", signed=False, subnormals=False)

# What NVIDIA's GPUs convert and multiply themselves.
NATIVE = (E4M3, E5M2)
# By the name that ml_dtypes and TVM both give them, tf32 aside.
BUILT_IN = {
    fmt.name: fmt
    for fmt in (
        *NATIVE,
        _layout("float8_e4m3", 4, 3, 7, "ieee"),
        _layout("float8_e3m4", 3, 4, 3, "ieee"),
        _layout("float8_e4m3fnuz", 4, 3, 8, "fnuz"),
        _layout("float8_e5m2fnuz", 5, 2, 16, "fnuz"),
        _layout("float8_e4m3b11fnuz", 4, 3, 11, "fnuz"),
        E8M0,
        _layout("float6_e2m3fn", 2, 3, 1, "finite"),
        _layout("float6_e3m2fn", 3, 2, 3, "finite"),
        E2M1,
        _layout("float16", 5, 10, 15, "ieee"),
        _layout("bfloat16", 8, 7, 127, "ieee"),
        _layout("tf32", 8, 10, 127, "ieee"),
    )
}
# A built-in format also goes by its name without the prefix, except that "e4m3" is NVIDIA's.
_by_name = {name.rpartition("_")[2]: fmt for name, fmt in BUILT_IN.items()} | BUILT_IN | {"e4m3": E4M3}


def get_format(name: str | Format) -> Format:
    """The built-in or registered format with this name. "e4m3" and "e5m2" are NVIDIA's two."""
    if isinstance(name, Format):
        return name
    if not isinstance(name, str) or name not in _by_name:
        known = ", ".join(dict.fromkeys(fmt.name for fmt in _by_name.values()))
        raise ValueError(f"unknown format {name!r}: use one of e4m3, e5m2, {known}, or pass a Format")
    return _by_name[name]


def is_built_in(fmt: Format) -> bool:
    """A format that nobody has registered may share a built-in one's name."""
    return BUILT_IN.get(fmt.name) == fmt


def claim_name(fmt: Format) -> None:
    """Makes `get_format` find this format by its name."""
    if _by_name.setdefault(fmt.name, fmt) != fmt:
        raise ValueError(f"the name {fmt.name!r} is taken by another format: {_by_name[fmt.name]}")
