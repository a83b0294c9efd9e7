"""Reductions over a row of logits: by a block of threads on a GPU, and by one thread on a CPU."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

from ...intrinsics import floats, ptx
from ...intrinsics.ptx import WARP, assign, when
from ..core.tensors import ceil_div, offset
from ..core.vectors import variable

THREADS, _IN_FLIGHT, _RUN = WARP * WARP, 16, 256

Values = Sequence[ir.Expr]  # of 32 bits each
Term = Callable[[ir.Expr, ir.Expr], Values]  # of a logit and its token
Combine = Callable[[Values, Values], Values]


def added(a: Values, b: Values) -> Values:
    return list(map(operator.add, a, b))


def greatest(a: Values, b: Values) -> Values:
    """The greater of two scores, with its token. A tie goes to the lower token."""
    is_b = T.Or(b[0] > a[0], T.And(b[0] == a[0], b[1] < a[1]))
    return [T.Select(is_b, second, first) for first, second in zip(a, b, strict=True)]


class Sweeps:
    def __init__(self, logits: ir.Var, row: ir.Expr, vocabulary: int) -> None:
        self._logits, self._row, self.vocabulary = logits, row, vocabulary

    def let(self, value: ir.Expr) -> ir.Expr:
        return variable(value)

    def exp(self, x: ir.Expr) -> ir.Expr:
        return tirx.exp(x)

    def logit(self, token: Any) -> ir.Expr:
        return self._logits[offset(self._row, self.vocabulary, token)]

    def _update(self, held: Values, others: Values, combine: Combine) -> None:
        new = [self.let(each) for each in combine(held, [self.let(each) for each in others])]
        for each, value in zip(held, new, strict=True):
            assign(each, value)

    def reduce(self, initial: Values, term: Term, combine: Combine) -> Values:
        """Reduces in runs, since one long float32 sum would lose its small terms."""
        held = [self.let(each) for each in initial]
        with T.serial(ceil_div(self.vocabulary, _RUN)) as run:
            own = [self.let(each) for each in initial]
            with T.serial(run * _RUN, T.min((run + 1) * _RUN, self.vocabulary)) as token:
                self._update(own, term(self.let(self.logit(token)), token), combine)
            self._update(held, own, combine)
        return held


class BlockSweeps(Sweeps):
    """Every thread gets the same result. Logits of minus infinity fill up the last turn."""

    def __init__(self, logits: ir.Var, row: ir.Expr, vocabulary: int, thread: ir.Expr) -> None:
        super().__init__(logits, row, vocabulary)
        self._thread, self._of_warps = thread, T.alloc_shared((4, WARP), "uint32")

    def let(self, value: ir.Expr) -> ir.Expr:
        return ptx.bind(value)

    def exp(self, x: ir.Expr) -> ir.Expr:
        return floats.exp2(x * T.float32(floats.LOG2_E))

    def _across_warp(self, held: Values, combine: Combine) -> None:
        for power in range(WARP.bit_length() - 1):
            words = [ptx.exchange(T.reinterpret("uint32", each), 1 << power) for each in held]
            self._update(held, list(map(_like, held, words)), combine)

    def reduce(self, initial: Values, term: Term, combine: Combine) -> Values:
        held, thread, last = [self.let(each) for each in initial], self._thread, self.vocabulary - 1
        with T.serial(ceil_div(self.vocabulary, THREADS * _IN_FLIGHT), unroll=False) as turn:
            tokens = [(turn * _IN_FLIGHT + nth) * THREADS + thread for nth in range(_IN_FLIGHT)]
            logits = [self.let(self.logit(T.min(token, last))) for token in tokens]
            for logit, token in zip(logits, tokens, strict=True):
                logit = self.let(T.Select(token <= last, logit, T.float32("-inf")))
                self._update(held, term(logit, token), combine)
        self._across_warp(held, combine)
        with when(thread % WARP == 0):
            for nth, each in enumerate(held):
                assign(self._of_warps[nth, thread // WARP], T.reinterpret("uint32", each))
        ptx.sync()
        for nth, each in enumerate(held):
            assign(each, _like(each, self._of_warps[nth, thread % WARP]))
        ptx.sync()
        self._across_warp(held, combine)
        return held


def _like(value: ir.Expr, word: ir.Expr) -> ir.Expr:
    return T.reinterpret(str(value.ty.dtype), word)
