"""Small floating-point formats as frozen data. Every limit is derived from the bit layout."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

Special = Literal["ieee", "fn", "fnuz", "finite"]


@dataclass(frozen=True)
class Format:
    """A sign bit, an exponent and a mantissa, with subnormals.

    `special` says which codes are not numbers:

    - "ieee": the top exponent holds infinity and the NaNs.
    - "fn": no infinity; the two codes with every exponent and mantissa bit set are NaN.
    - "fnuz": no infinity and no negative zero, whose code is the only NaN.
    - "finite": every code is a number.
    """

    name: str
    _: KW_ONLY
    exponent_bits: int
    mantissa_bits: int
    bias: int
    special: Special

    def __post_init__(self) -> None:
        if self.special not in get_args(Special):
            raise ValueError(f"special must be one of {get_args(Special)}, not {self.special!r}")
        if not all(isinstance(n, int) for n in (self.exponent_bits, self.mantissa_bits, self.bias)):
            raise TypeError("exponent_bits, mantissa_bits and bias must be integers")
        if self.exponent_bits < 2 or self.mantissa_bits < 1 or self.bits > 16:
            raise ValueError(
                f"format {self.name!r} needs at least 2 exponent bits and 1 mantissa bit, "
                "and at most 16 bits with the sign"
            )
        top_exponent = (self.max_code >> self.mantissa_bits) - self.bias
        if top_exponent > 127 or 1 - self.bias - self.mantissa_bits < -149:
            raise ValueError(f"format {self.name!r} has values that float32 cannot hold: change its bias")

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def max(self) -> float:
        """The largest finite value."""
        exponent, mantissa = divmod(self.max_code, 1 << self.mantissa_bits)
        return math.ldexp((1 << self.mantissa_bits) + mantissa, exponent - self.bias - self.mantissa_bits)

    @property
    def min_normal(self) -> float:
        return math.ldexp(1, 1 - self.bias)

    @property
    def min_subnormal(self) -> float:
        return math.ldexp(1, 1 - self.bias - self.mantissa_bits)

    @property
    def max_exact_integer(self) -> int:
        """The largest n for which the format holds every integer from 0 to n."""
        if self.min_subnormal > 1:
            return 0
        return min(2 << self.mantissa_bits, int(self.max))

    @property
    def sign_bit(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def max_code(self) -> int:
        """The code of `max`."""
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1}.get(self.special, 0)
        return self.sign_bit - 1 - reserved

    @property
    def nan_code(self) -> int | None:
        """The code that NaN is encoded as, its sign aside."""
        return {"fnuz": self.sign_bit, "finite": None}.get(self.special, self.sign_bit - 1)


E4M3 = Format("float8_e4m3fn", exponent_bits=4, mantissa_bits=3, bias=7, special="fn")
E5M2 = Format("float8_e5m2", exponent_bits=5, mantissa_bits=2, bias=15, special="ieee")

# The formats that compiled code handles, by TVM's name for them, which is also ml_dtypes' and torch's.
COMPILED_FORMATS = {fmt.name: fmt for fmt in (E4M3, E5M2)}
_NAMES = {"e4m3": E4M3, "e5m2": E5M2, **COMPILED_FORMATS}


def get_format(name: str | Format) -> Format:
    """The built-in format with this name. "e4m3" and "e5m2" are NVIDIA's two."""
    if isinstance(name, Format):
        return name
    if not isinstance(name, str) or name not in _NAMES:
        raise ValueError(f"unknown format {name!r}: use one of {', '.join(_NAMES)}")
    return _NAMES[name]


def get_compiled_format(name: str | Format) -> Format:
    """`get_format` for kernels, which take fewer formats than `encode` and `decode` do."""
    fmt = get_format(name)
    if fmt not in COMPILED_FORMATS.values():
        raise ValueError(f"kernels take e4m3 or e5m2, not the format {fmt.name!r}")
    return fmt
