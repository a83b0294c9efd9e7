"""Rounding toward zero, and stochastic rounding, in TE. The codes are those of `encode`, seed for seed.

Each starts from the nearest code, and looks up its neighbours. NumPy's generator, PCG64, is a linear
recurrence of 128 bits, so an element's number follows from its row's state and a jump for its column.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np
from tvm import ir, te, tirx

from ..lowering.casts import decode, encode
from ..numerics import codec
from ..numerics.formats import Format

_MULTIPLIER, _MODULUS = 0x2360ED051FC65DA44385DF649FCCF645, 2**128


@functools.cache
def neighbours(fmt: Format) -> np.ndarray:
    """For each code, the codes of the next finite values below and above. At either end it has itself."""
    values = codec.decode(np.arange(len(fmt.values) or 1 << fmt.bits), fmt)
    if fmt.values:
        codes = codec.sorted_table(fmt)[1]
    else:
        codes = np.flatnonzero(np.isfinite(values))
        codes = codes[np.lexsort((~np.signbit(values[codes]), values[codes]))]
    table = np.arange(1 << fmt.bits, dtype=np.int32).repeat(2).reshape(-1, 2)
    # A zero's neighbour is never the other zero.
    below, above = (np.searchsorted(values[codes], values[codes], side) for side in ("left", "right"))
    table[codes, 0] = np.where(below > 0, codes[below - 1], codes)
    table[codes, 1] = np.where(above < len(codes), codes[above % len(codes)], codes)
    return table


def _halves(numbers: list[int]) -> np.ndarray:
    return np.frombuffer(b"".join(each.to_bytes(16, "little") for each in numbers), np.int64).reshape(-1, 2)


def _recurrence(first: int, factor: int, term: int, count: int) -> list[int]:
    return list(
        itertools.accumulate(range(count - 1), lambda x, _: (x * factor + term) % _MODULUS, initial=first)
    )


def generator_tables(seed: int, m: int, k: int) -> list[np.ndarray]:
    """The state at the start of each row, and each column's factor and term."""
    start = np.random.PCG64(seed).state["state"]
    factors = _recurrence(_MULTIPLIER, _MULTIPLIER, 0, k)
    terms = _recurrence(start["inc"], _MULTIPLIER, start["inc"], k)
    states = _recurrence(start["state"], factors[-1], terms[-1], m)
    return [_halves(each) for each in (states, factors, terms)]


def _uint64(value: int) -> ir.Expr:
    return tirx.const(value, "uint64")


def _high_product(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    half, mask = _uint64(32), _uint64(2**32 - 1)
    middle = (a >> half) * (b & mask) + ((a & mask) * (b & mask) >> half)
    return (a >> half) * (b >> half) + (middle >> half) + ((a & mask) * (b >> half) + (middle & mask) >> half)


def uniform(tables: list[te.Tensor], row: ir.Expr, column: ir.Expr) -> ir.Expr:
    """What `Generator.random` gives for this element."""
    state, factor, term = (
        [tirx.reinterpret("uint64", table(at, half)) for half in (0, 1)]
        for table, at in zip(tables, (row, column, column), strict=True)
    )
    product, one, top = state[0] * factor[0], _uint64(1), _uint64(63)
    # TVM would simplify a comparison of the sum with its term as if nothing could overflow.
    carry = (product >> one) + (term[0] >> one) + (product & term[0] & one) >> top
    high = _high_product(state[0], factor[0]) + state[0] * factor[1] + state[1] * factor[0] + term[1] + carry
    mixed, turn = high ^ product + term[0], high >> _uint64(58)
    bits = mixed >> turn | mixed << (top ^ turn) << one
    return (bits >> _uint64(11)).astype("float64") * tirx.const(2.0**-53, "float64")


def directed(value: ir.Expr, fmt: Format, table: te.Tensor, random: Callable[[], ir.Expr] | None) -> ir.Expr:
    """The code toward zero. With `random` it may be the next one out, the likelier the nearer that is."""
    code = encode(value, fmt)
    below, above = (
        tirx.Select(is_past, table(code.astype("int64"), side).astype(fmt.storage), code)
        for side, is_past in enumerate((decode(code, fmt) > value, decode(code, fmt) < value))
    )
    is_negative = tirx.reinterpret("int32", value) < 0
    near, far = tirx.Select(is_negative, above, below), tirx.Select(is_negative, below, above)
    if random is None:
        return near
    start, end = (decode(each, fmt).astype("float64") for each in (near, far))
    return tirx.Select(random() < (value.astype("float64") - start) / (end - start), far, near)
