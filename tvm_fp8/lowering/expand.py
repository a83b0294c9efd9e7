"""Turns the casts that are left after lowering into bit arithmetic and table lookups.

Operands go through one-element buffers. Through Let or repeated operands, a chain of casts takes
TVM's code generator exponential time.
"""

from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.backend.cuda.op import cuda_func_call

from ..numerics.formats import Format
from ..support.search import find
from . import bit_arithmetic, tables
from .casts import Cast, cast_of
from .lanes import ON_THE_STACK
from .targets import is_cuda


def has_cast(node: ir.Expr | tirx.Stmt) -> bool:
    return any(cast_of(call) for call in find(node, ir.Call))


def expand_casts(func: tirx.PrimFunc) -> tirx.PrimFunc:
    expander = _Expander(is_cuda(func.attrs["target"]))
    body = expander.statement(func.body)
    if has_cast(body):
        raise ValueError(
            "a loop's bounds or condition cast a small float: store the cast in a variable first"
        )
    return func.with_body(tirx.SeqStmt([*expander.prologue, body]) if expander.prologue else body)


class _Expander:
    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.prologue: list[tirx.Stmt] = []
        self.tables: dict[Format, ir.Var] = {}

    def statement(self, root: tirx.Stmt) -> tirx.Stmt:
        def visit(statement: tirx.Stmt, mutator: Any) -> tirx.Stmt:
            before: list[tirx.Stmt] = []
            if isinstance(statement, tirx.IfThenElse):
                condition = self._hoist(statement.condition, before)
                sides = (
                    None if side is None else mutator.mutate(side)
                    for side in (statement.then_case, statement.else_case)
                )
                statement = tirx.IfThenElse(condition, *sides)
            else:
                statement = self._hoist(statement, before)
            return tirx.SeqStmt([*before, statement]) if before else statement

        kinds = tirx.BufferStore, tirx.Bind, tirx.Evaluate, tirx.AssertStmt, tirx.IfThenElse
        return tvm_ffi.structural_mutate(root, (kinds, visit))

    def _temporary(self, like: ir.Expr, before: list[tirx.Stmt]) -> ir.Var:
        scope = "local" if self.on_gpu else "global"
        buffer = tirx.decl_buffer((1,), like.ty.dtype, "operand", scope=scope, layout=None)
        before.append(tirx.AllocBuffer(buffer, annotations=ON_THE_STACK))
        return buffer

    def _lookup(self, fmt: Format, index: ir.Expr) -> ir.Expr:
        words = tables.words(fmt)
        if self.on_gpu:
            name = f"table_{fmt.name}_{hash(words) % 2**32:x}"
            source = (
                f"\n__device__ const unsigned {name}_words[] = {{{', '.join(map(hex, words))}}};\n"
                f"__device__ __forceinline__ unsigned {name}(int index) {{ return {name}_words[index]; }}\n"
            )
            return cuda_func_call(name, index, source_code=source, return_type="uint32")
        if fmt not in self.tables:
            table = self.tables[fmt] = tirx.decl_buffer((len(words),), "uint32", "table", layout=None)
            self.prologue.append(tirx.AllocBuffer(table, annotations=ON_THE_STACK))
            self.prologue += [
                tirx.BufferStore(table, tirx.const(w, "uint32"), [i]) for i, w in enumerate(words)
            ]
        return self.tables[fmt][index]

    def _expand(self, cast: Cast, arg: ir.Expr, before: list[tirx.Stmt]) -> ir.Expr:
        def keep(value: ir.Expr) -> ir.Expr:
            buffer = self._temporary(value, before)
            before.append(tirx.BufferStore(buffer, value, [0]))
            return buffer[0]

        def lookup(index: ir.Expr) -> ir.Expr:
            return self._lookup(cast.format, index)

        if not cast.format.values:
            return (bit_arithmetic.encode if cast.encodes else bit_arithmetic.decode)(keep(arg), cast.format)
        return (
            tables.encode(keep(arg), cast.format, lookup, keep)
            if cast.encodes
            else tables.decode(arg, lookup)
        )

    def _hoist(self, root: Any, before: list[tirx.Stmt]) -> Any:
        """Expands the casts under `root`, and adds the statements that they need to `before`."""

        def visit_call(call: ir.Call, mutator: Any) -> ir.Expr:
            if cast := cast_of(call):
                return self._expand(cast, mutator.mutate(call.args[0]), before)
            if getattr(call.op, "name", "").endswith(".if_then_else") and has_cast(call):
                # Only the chosen side may be evaluated: the other can read out of bounds.
                result = self._temporary(call, before)
                sides = [self.statement(tirx.BufferStore(result, side, [0])) for side in call.args[1:]]
                before.append(tirx.IfThenElse(mutator.mutate(call.args[0]), *sides))
                return result[0]
            return mutator.default_mutate(call)

        def visit_let(let: tirx.Let, mutator: Any) -> ir.Expr:
            if not has_cast(let.body):
                return mutator.default_mutate(let)
            before.append(tirx.Bind(let.var, mutator.mutate(let.value)))
            return mutator.mutate(let.body)

        return tvm_ffi.structural_mutate(root, [(ir.Call, visit_call), (tirx.Let, visit_let)])
