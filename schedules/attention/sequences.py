"""Where a sequence's queries and keys lie, and which keys each query sees.

Whatever a tensor says of lengths, spans, ends and pages is clamped, so that no kernel reads stray memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import ir, tirx

from ...intrinsics.ptx import bind
from ..core.loads import ScalarLoad, gpu_load
from ..core.tensors import Tensors, int32, offset
from .problem import AttentionProblem


class Sequence(NamedTuple):
    batch: Any
    first_query: Any  # among those of the whole batch
    queries: Any
    length: Any
    # 1, or NaN if its length was out of range. A GPU cannot raise, so the outputs are multiplied by this.
    validity: ir.Expr
    unbiased: Any  # the keys before this one have no bias
    shown: Any  # no query sees this key or a later one. It is the length, unless the spans say less.


@dataclass(frozen=True)
class Sequences:
    problem: AttentionProblem
    tensors: Tensors
    load: ScalarLoad
    let: Callable[[ir.Expr], ir.Expr]  # evaluates once

    @property
    def batch(self) -> ir.Expr:
        return self.tensors.sizes[2]

    @property
    def most_keys(self) -> ir.Expr:
        return self.tensors.sizes[1] * (self.problem.page_tokens or 1)

    def _clamped(self, value: ir.Expr, least: Any, most: Any) -> ir.Expr:
        least, most = (int32(each).astype(value.ty.dtype) for each in (least, most))
        return self.let(int32(tirx.max(tirx.min(value, most), least)))

    def end(self, batch: Any) -> ir.Expr:
        """The end of a sequence's packed queries. That of sequence -1 is 0."""
        stored = self._clamped(self.load(self.tensors["ends"], tirx.max(batch, 0)), 0, self.tensors.m)
        return tirx.Select(batch < 0, 0, stored)

    def at(self, batch: ir.Expr) -> Sequence:
        first, queries = batch * self.tensors.m, self.tensors.m
        if self.problem.page_tokens:
            first = self.let(self.end(batch - 1))
            queries = self.let(tirx.max(self.end(batch) - first, 0))
        length, validity = self._length(batch)
        if not self.problem.has_spans:
            return Sequence(batch, first, queries, length, validity, 0, length)
        spans = (self.load(self.tensors["spans"], 2 * batch + nth) for nth in (0, 1))
        unbiased, shown = (self._clamped(each, 0, length) for each in spans)
        return Sequence(batch, first, queries, length, validity, unbiased, shown)

    def _length(self, batch: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        one = tirx.const(1, "float32")
        if not self.problem.lengths_dtype:
            return self.most_keys, one
        given = self.let(self.load(self.tensors["lengths"], batch))
        length = self._clamped(given, 0, self.most_keys)
        nan = tirx.reinterpret("float32", tirx.const(0x7FC00000, "uint32"))
        return length, tirx.Select(given == length.astype(given.ty.dtype), one, nan)

    def visible(self, sequence: Sequence, query: Any) -> tuple[Any, Any]:
        """The first key that a query sees, and the one past its last. The first may be the greater."""
        if not self.problem.is_causal:
            return 0, sequence.shown
        end = sequence.length - sequence.queries + query + 1
        begin = tirx.max(end - self.problem.window, 0) if self.problem.window else 0
        return begin, tirx.min(end, sequence.shown) if self.problem.has_spans else end

    def page(self, sequence: Sequence, key: ir.Expr) -> ir.Expr:
        """The page of a key that the sequence has. Without pages, a sequence is one page."""
        if not self.problem.page_tokens:
            return sequence.batch
        at = offset(sequence.batch, self.tensors.sizes[1], key // self.problem.page_tokens)
        return self._clamped(self.load(self.tensors["table"], at), 0, self.tensors.sizes[3] - 1)

    def key_row(self, page: ir.Expr, key: ir.Expr, kv_head: Any) -> ir.Expr:
        """The row of k and v, as if neither were a view."""
        heads, tokens = self.problem.kv_heads, self.problem.page_tokens
        if tokens:
            return (page * heads + kv_head) * tokens + key % tokens
        return (page * self.most_keys + key) * heads + kv_head

    def query_row(self, sequence: Sequence, kv_head: Any, row: Any) -> ir.Expr:
        """The row of the output, and so of q. `row` counts through the group's heads, query by query."""
        group = self.problem.group
        return (sequence.first_query + row // group) * self.problem.heads + kv_head * group + row % group

    def stored_row(self, name: str, row: Any) -> Any:
        """Where a `key_row` or a `query_row` lies in the tensor of q, k or v, which may have more heads."""
        heads, (first_head, all_heads) = self.problem.heads_of(name), self.problem.view(name)
        return row if all_heads == heads else row + row // heads * (all_heads - heads) + first_head

    def start(self, name: str, row: Any, column: Any = 0) -> ir.Expr:
        """The flat index of an element of q, k or v, in a `key_row` or a `query_row`."""
        return offset(self.stored_row(name, row), self.problem.width, column)

    def bias_row(self, sequence: Sequence, head: Any, query: Any) -> ir.Expr:
        """The flat index of the bias of key 0. `query` counts within the sequence, and must exist."""
        assert self.problem.bias
        row, extents = offset(0, 0, 0), (self.batch, self.problem.heads, self.tensors.m)
        for is_full, extent, at in zip(
            self.problem.bias, extents, (sequence.batch, head, query), strict=True
        ):
            row = offset(row, extent, at) if is_full else row
        return offset(row, self.most_keys)

    def bias(self, sequence: Sequence, row: ir.Expr, key: ir.Expr) -> ir.Expr:
        """A key's bias, or zero where the spans say so. Any key may be asked for, if there is one."""
        value = self.load(self.tensors["bias"], row + tirx.max(tirx.min(key, self.most_keys - 1), 0))
        zero = tirx.const(0, "float32")
        return tirx.Select(key < sequence.unbiased, zero, value) if self.problem.has_spans else value

    def scale(self, name: str, row: Any) -> ir.Expr:
        if (scaling := self.problem.scaling(name)) is None:
            return tirx.const(1, "float32")
        return self.load(self.tensors[f"{name}_scale"], self.stored_row(name, row) if scaling == "row" else 0)


def gpu_sequences(problem: AttentionProblem, tensors: Tensors) -> Sequences:
    return Sequences(problem, tensors, gpu_load, bind)
