"""`te.create_prim_func` simplifies as if floats were real numbers: `x != x` is false, and `x - x` is zero.

It fails on a custom dtype, for which it cannot make that zero.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, te, tirx

_OPAQUE = "tirx.tvm_fp8_opaque"
ir.register_op_attr(_OPAQUE, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
ir.register_op_attr(_OPAQUE, "TScriptPrinterName", _OPAQUE.removeprefix("tirx."))

ARITHMETIC = (
    *(tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod, tirx.Min, tirx.Max),
    *(tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE),
)


class _Hider:
    """Copies a graph of tensors. Each operation on the chosen types, and each operand, looks unique."""

    def __init__(self, is_chosen: Callable[[ir.Type], Any]) -> None:
        self._is_chosen, self._numbers, self._ops = is_chosen, itertools.count(), dict[Any, Any]()

    def _opaque(self, value: ir.Expr) -> ir.Expr:
        return ir.Call(ir.Op.get(_OPAQUE), [value, tirx.const(next(self._numbers))], ret_ty=value.ty)

    def _operation(self, op: ir.Expr, mutator: Any) -> ir.Expr:
        if not self._is_chosen(op.a.ty):
            return mutator.default_mutate(op)
        return self._opaque(type(op)(*(self._opaque(mutator.mutate(each)) for each in (op.a, op.b))))

    def _copy(self, op: Any) -> Any:
        inputs = [self.tensor(each) for each in op.input_tensors]
        is_same = all(new.op.same_as(old.op) for new, old in zip(inputs, op.input_tensors, strict=True))
        types = [each.dtype for each in (*inputs, op.output(0))]
        if isinstance(op, te.ComputeOp) and (
            not is_same or any(self._is_chosen(ir.PrimType(x) if isinstance(x, str) else x) for x in types)
        ):
            visitors = [
                (te.Tensor, lambda each, _: self.tensor(each)),
                (te.CommReducer, lambda each, _: each),
                (ARITHMETIC, self._operation),
            ]
            body = [tvm_ffi.structural_mutate(each, visitors) for each in op.body[:1]]
            if isinstance(first := body[0], te.Reduce):  # whose outputs must share one expression
                parts = first.combiner, first.source, first.axis, first.condition
                body = [te.Reduce(*parts, nth, first.init) for nth in range(len(op.body))]
            else:
                body += [tvm_ffi.structural_mutate(each, visitors) for each in op.body[1:]]
            return te._ffi_api.ComputeOp(op.name, op.tag, op.attrs, op.axis, body)
        if is_same:
            return op
        buffers = op.input_placeholders, op.output_placeholders
        return te._ffi_api.ExternOp(op.name, op.tag, op.attrs, inputs, *buffers, op.body)

    def tensor(self, tensor: te.Tensor) -> te.Tensor:
        if isinstance(tensor.op, te.PlaceholderOp):
            return tensor
        if tensor.op not in self._ops:
            self._ops[tensor.op] = self._copy(tensor.op)
        return self._ops[tensor.op].output(tensor.value_index)

    def tensors(self, tensors: Sequence[te.Tensor]) -> list[te.Tensor]:
        """Inputs first, so that a long chain needs no deep recursion."""
        waiting = list(tensors)
        while waiting:
            unseen = (x for x in waiting[-1].op.input_tensors if x.op.input_tensors and x.op not in self._ops)
            if (first := next(unseen, None)) is None:
                self.tensor(waiting.pop())
            else:
                waiting.append(first)
        return [self.tensor(each) for each in tensors]


def _revealed(call: ir.Call) -> ir.Expr:
    return call.args[0] if getattr(call.op, "name", "") == _OPAQUE else call


def as_written(
    tensors: Sequence[te.Tensor], is_chosen: Callable[[ir.Type], Any], *index_dtype: str
) -> tirx.PrimFunc:
    """`te.create_prim_func`, which leaves the arithmetic of the chosen types as it is."""
    func = te.create_prim_func(_Hider(is_chosen).tensors(tensors), *index_dtype)
    return tvm_ffi.structural_map(func, (ir.Call, _revealed))
