"""Reads the names that version 1 of the tuning records gave to kernels. Nothing here may ever change."""

import re

from .operator import make_key
from .variant import ANY, Range, Ranges

_HELD = r"\w+(?: by \w+)?"
_STEPS = r"a cast|\w+(?:, \w+)*?"
_LINEAR = re.compile(
    rf"linear N=(?P<n>\d+) K=(?P<k>\d+), (?P<x>{_HELD}) x (?P<w>{_HELD})(?:, then (?P<steps>{_STEPS}))?"
    r", to (?P<out>\w+)(?:, (?P<bias>\w+) bias)?(?P<fast>, fast accumulation)?(?:, (?P<cast>\w+) path)?"
)
_QUANTIZE = re.compile(
    rf"quantize K=(?P<k>\d+), (?P<x>\w+) to (?P<data>{_HELD})(?:, after (?P<steps>{_STEPS}))?"
    r"(?P<keeps>, keeping the values)?"
)
_FACTOR = r"(?P<{0}>\w+)(?P<{0}_transposed> transposed)?(?: scaled every (?P<{0}_span>\d+))?"
_MATMUL = re.compile(
    rf"matmul N=(?P<n>\d+) K=(?P<k>\d+), {_FACTOR.format('a')} x {_FACTOR.format('b')}, to (?P<out>[^ ,]+)"
    r"(?:, (?P<batches>\d+) batches|(?P<free>, batches))?(?:, (?P<cast>\w+) path)?"
)
_FULL_NAMES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


def _held(text: str) -> str:
    name, *scaling = text.split(" by ")
    return "/".join([_FULL_NAMES.get(name, name), *scaling])


def _steps(text: str | None) -> str | None:
    return text and text.replace("a cast", "astype").replace(", ", "+")


def migrated(name: str, rows: Range) -> tuple[str, Ranges]:
    """The key and the ranges that stand for a version 1 kernel and its rows."""
    if found := _LINEAR.fullmatch(name):
        key = make_key(
            "linear",
            n=found["n"],
            k=found["k"],
            x=_held(found["x"]),
            w=_held(found["w"]),
            out=found["out"],
            bias=found["bias"],
            epilogue=_steps(found["steps"]),
            fast=bool(found["fast"]),
            cast=found["cast"],
        )
        return key, (rows,)
    if found := _QUANTIZE.fullmatch(name):
        key = make_key(
            "quantize",
            k=found["k"],
            x=found["x"],
            data=_held(found["data"]),
            prologue=_steps(found["steps"]),
            keeps_values=bool(found["keeps"]),
        )
        return key, (rows,)
    if found := _MATMUL.fullmatch(name):
        key = make_key(
            "matmul",
            n=found["n"],
            k=found["k"],
            a=found["a"],
            a_transposed=bool(found["a_transposed"]),
            a_scale_span=found["a_span"],
            b=found["b"],
            b_transposed=bool(found["b_transposed"]),
            b_scale_span=found["b_span"],
            out=found["out"],
            batches="free" if found["free"] else found["batches"],
            cast=found["cast"],
        )
        return key, (rows, ANY) if found["free"] else (rows,)  # such a record held for any batch
    return name, (rows,)
