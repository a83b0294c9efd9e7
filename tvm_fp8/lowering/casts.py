"""Casts between float32 and a format's codes, as calls that TVM's simplifier passes over.

`expand.py` and `cutlass.py` turn them into code.
"""

import threading
from typing import NamedTuple

from tvm import ir, tirx

from ..numerics import codec
from ..numerics.formats import Format
from .lanes import same_lanes


class Cast(NamedTuple):
    format: Format
    encodes: bool
    vectorizes: bool = True
    is_twin: bool = False  # the same cast under another name, so that no two operands look equal


_ops: dict[Cast, str] = {}
_casts: dict[str, Cast] = {}
_registering = threading.Lock()


def call(cast: Cast, arg: ir.Expr) -> ir.Expr:
    with _registering:
        if cast not in _ops:
            name = f"tirx.tvm_fp8_{'encode' if cast.encodes else 'decode'}_{cast.format.name}_{len(_ops)}"
            ir.register_op_attr(name, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
            ir.register_op_attr(name, "TVectorizable", cast.vectorizes)
            ir.register_op_attr(name, "TScriptPrinterName", name.removeprefix("tirx."))
            _ops[cast], _casts[name] = name, cast
    return tirx.call_intrin(
        same_lanes(cast.format.storage if cast.encodes else "float32", arg), _ops[cast], arg
    )


def cast_of(expr: ir.Expr) -> Cast | None:
    return _casts.get(expr.op.name) if isinstance(expr, ir.Call) and isinstance(expr.op, ir.Op) else None


def decode(code: ir.Expr, fmt: Format) -> ir.Expr:
    """The float32 value of a code."""
    if isinstance(code, tirx.IntImm):
        return tirx.const(float(codec.decode(code.value, fmt)), "float32")
    return call(Cast(fmt, encodes=False), code)


def encode(value: ir.Expr, fmt: Format) -> ir.Expr:
    """The code nearest to a float32, ties to even, saturating.

    In a format with no NaN, NaN gives the largest value, as on NVIDIA's GPUs.
    """
    return call(Cast(fmt, encodes=True), value)
