"""TVM's LegalizeOps writes a loop nest in Python for each call. Here calls that are alike share one."""

import functools
from collections.abc import Callable

import tvm_ffi
from tvm import ir, relax

from ..compat.relu_nan import KEEPS_NAN
from ..support.search import find
from . import graph

Legalizer = Callable[[relax.BlockBuilder, ir.Call], ir.Expr]


def legalize(mod: ir.IRModule) -> ir.IRModule:
    functions = (func for func in mod.functions.values() if isinstance(func, relax.Function))
    ops = {call.op for func in functions for call in find(func, ir.Call) if isinstance(call.op, ir.Op)}
    legalizers = {op.name: found for op in ops if (found := op.get_attr("FLegalize"))} | KEEPS_NAN
    remembering = {name: functools.partial(_once, each, {}) for name, each in legalizers.items()}
    return relax.transform.LegalizeOps(remembering)(mod)


def _once(legalizer: Legalizer, known: dict, builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    """A legalizer sees the attributes, the types of the variables, and the whole of any other argument."""
    args = list(call.args)
    tensors = [each for each in args if isinstance(each, ir.Var)]
    if not all(map(graph.dtype_of, tensors)) or len(set(tensors)) < len(tensors):
        return legalizer(builder, call)
    seen = tvm_ffi.convert([call.attrs, [each.ty if isinstance(each, ir.Var) else [each] for each in args]])
    key = tvm_ffi.structural_hash(seen)
    if key in known and tvm_ffi.structural_equal(seen, known[key][0]):
        _, first, places = known[key]
        operands = relax.Tuple([args[place] for place in places])
        return ir.Call(first.op, [first.args[0], operands, *first.args[2:]], ty_args=first.ty_args)
    result = legalizer(builder, call)
    # A legalizer that works out a size from values gives it a name, which belongs to that call alone.
    if graph.op_name(result) == "call_tir" and tvm_ffi.structural_equal(result.ty_args[0], call.ty):
        places = [
            next((n for n, arg in enumerate(args) if arg.same_as(each)), -1) for each in result.args[1].fields
        ]
        if -1 not in places:
            known[key] = seen, result, places
    return result
