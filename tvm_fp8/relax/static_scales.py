"""Finds each quantization by a static scale, so that the row kernel computes it with what comes before."""

import math

from tvm import ir, relax
from tvm.relax.expr_functor import mutator
from tvm.target import Target

from ..numerics.formats import NATIVE
from ..numerics.scaling import Encoding
from ..ops import CastRows
from . import graph, operators
from .rewriting import BlockRewriter, rewrite_blocks

_FORMATS = {each.name: each for each in NATIVE}


@mutator
class _Finder(BlockRewriter):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target

    def finds_work(self) -> bool:
        return any(graph.dtype_of(var) in _FORMATS for var in self.bindings)

    def rewrite(self, call: ir.Call) -> ir.Expr | None:
        is_cast = graph.op_name(call) == "astype" and graph.dtype_of(call) in _FORMATS
        quotient = graph.producer(call.args[0], "divide", self.bindings) if is_cast else None
        if quotient is None or graph.dtype_of(quotient) != "float32":
            return None
        x, scale = quotient.args[0], graph.number(quotient.args[1]) or 0
        if (cast := graph.producer(x, "astype", self.bindings)) is not None:
            x = cast.args[0] if graph.dtype_of(cast.args[0]) == "float32" else x
        x, encoding = (
            graph.before_widening(x, self.bindings),
            Encoding(_FORMATS[graph.dtype_of(call)], "tensor"),
        )
        op = CastRows(graph.last_size(x) or 0, graph.dtype_of(x), encoding)
        if not (0 < scale < math.inf and x.ty.ndim == call.ty.ndim and op.has_kernel(self.target)):
            return None
        args = [self.visit_expr(x), relax.const([scale], "float32")]
        return operators.call(operators.CAST_ROWS, args, encoding=encoding.to_json())


def find_static_scales(mod: ir.IRModule, target: Target) -> ir.IRModule:
    """A graph spells a static scale as a division by a constant and a cast, which any target can compute."""
    return rewrite_blocks(mod, _Finder(target))
