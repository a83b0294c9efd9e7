"""`tvm-fp8 formats`."""

from ..numerics.formats import BUILT_IN
from .output import AsJson, show, show_json, table

_LAYOUT = ("name", "bits", "exponent_bits", "mantissa_bits", "bias", "special")
_LIMITS = ("max", "min_normal", "min_subnormal", "max_exact_integer")


def formats(as_json: AsJson = False) -> None:
    """List the built-in formats and their limits."""
    rows = [{key: getattr(fmt, key) for key in (*_LAYOUT, *_LIMITS)} for fmt in BUILT_IN.values()]
    if as_json:
        show_json(rows)
        return
    headers = [key.replace("_", "\n") for key in rows[0]]
    cells = ([f"{v:.5g}" if isinstance(v, float) else v for v in row.values()] for row in rows)
    show(table(headers, cells))
