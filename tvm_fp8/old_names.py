"""Keeps alive the modules that earlier manuals imported from, or that pickles name."""

import dataclasses
import functools
import importlib
import sys
import types
from collections.abc import Sequence
from typing import Any

from tvm import ir, tirx

from .compat.script_parser import script
from .ops import Linear
from .schedules.core.tensors import Tensors, offset
from .schedules.core.variant import Variant

_MOVED = {
    "formats": "numerics.formats",
    "scaling": "numerics.scaling",
    "relax.recipe": "quantization.recipe",
    "relax.report": "quantization.report",
}


@dataclasses.dataclass(frozen=True)
class _Operands:
    """A linear layer's tensors, as its schedules once saw them."""

    op: Linear
    tensors: Tensors

    @property
    def m(self) -> ir.Var:
        return self.tensors.m

    def __getitem__(self, name: str) -> ir.Var:
        return self.tensors[name]

    def load(self, name: str, row: Any, column: Any, lanes: int = 1) -> ir.Expr:
        return (self.op.gemm.a if name == "x" else self.op.gemm.b).load(self.tensors, row, column, lanes)


def _scaled(op: Linear, operands: _Operands, total: ir.Expr, row: Any, column: Any) -> ir.Expr:
    return op.gemm.epilogue.evaluate(operands.tensors, 0, row, column, total)


def _entry_function(op: Linear, variants: Sequence[Variant]) -> tirx.PrimFunc:
    def build(variant: Any, tensors: Tensors) -> tirx.PrimFunc:
        return variant.build(_Operands(op, tensors))

    return op.function([dataclasses.replace(each, build=functools.partial(build, each)) for each in variants])


_REBUILT: dict[str, dict[str, object]] = {
    "schedules.kernel": {"Variant": Variant, "entry_function": _entry_function},
    "schedules.operands": {"offset": offset, "scaled": _scaled},
    "schedules.parsing": {"script": script},
}


def install() -> None:
    modules = {old: importlib.import_module(f".{new}", __package__) for old, new in _MOVED.items()}
    for name, members in _REBUILT.items():
        modules[name] = types.ModuleType(f"{__package__}.{name}")
        vars(modules[name]).update(members)
    for name, module in modules.items():
        parent, _, child = (path := f"{__package__}.{name}").rpartition(".")
        sys.modules[path] = module
        setattr(importlib.import_module(parent), child, module)
