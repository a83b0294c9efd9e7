"""Sampling with no sort and no scratch memory.

Each token draws an exponential time, at a rate of its probability, and the first to arrive is a sample. If
top-p excludes the winner, it excludes all that are no likelier too, and the same race is run among the rest.
"""

from typing import NamedTuple

from tvm import ir, tirx
from tvm.script import tirx as T

from ...intrinsics import ptx
from ...intrinsics.ptx import assign, named, when
from ..core.tensors import Tensors
from ..core.variant import Variant, function
from .sweeps import THREADS, BlockSweeps, Sweeps, Values, added, greatest

_LEAST_RANK = -(2**31) + 1


class Settings(NamedTuple):
    """A row of "settings", as 32-bit words. All zeros choose the likeliest token."""

    inverse_temperature: ir.Expr  # float32
    top_p: ir.Expr  # float32
    top_k: ir.Expr  # 0 for all
    noise: ir.Expr  # random bits, new for each sample
    more_noise: ir.Expr


def _zero() -> ir.Expr:
    return T.float32(0)


def _nobody() -> Values:
    return T.float32("-inf"), T.int32(0)


class _Sampler:
    def __init__(self, tensors: Tensors, row: ir.Expr, sweeps: Sweeps) -> None:
        self.tensors, self.row, self.sweeps, self.let = tensors, row, sweeps, sweeps.let
        count, dtypes = len(Settings._fields), ("float32", "float32", "int32", "uint32", "uint32")
        words = (tensors["settings"][row * count + nth] for nth in range(count))
        self.settings = Settings(*map(self.let, map(T.reinterpret, dtypes, words)))

    def _rank(self, logit: ir.Expr) -> ir.Expr:
        """An integer that is ordered as the logits are."""
        bits = self.let(T.reinterpret("int32", logit))
        return self.let(T.Select(bits < 0, 0 - (bits & 0x7FFFFFFF), bits))

    def _scaled(self, logit: ir.Expr) -> ir.Expr:
        return self.let(logit - self.largest) * self.settings.inverse_temperature

    def _time(self, token: ir.Expr) -> ir.Expr:
        """A token's exponential time.

        It is exact where it is short, since that is how an unlikely token wins.
        """
        bits = token.astype("uint32")
        for noise in (self.settings.noise, self.settings.more_noise):
            bits = self.let(bits ^ noise)
            for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):  # MurmurHash3's finalizer
                bits = self.let((bits ^ (bits >> shift)) * T.uint32(factor))
        u = self.let((bits.astype("float32") + T.float32(0.5)) * T.float32(2.0**-32))
        u, one = self.let(T.min(u, T.float32(1 - 2.0**-24))), T.float32(1)
        series = u * (one + u * (T.float32(1 / 2) + u / T.float32(3)))
        return T.Select(u < T.float32(2.0**-6), series, _zero() - tirx.log(one - u))

    def _least_of_top_k(self) -> ir.Expr:
        """A rank that the top k reach, with their ties. Each sweep leaves a quarter of the range."""
        k, low = self.settings.top_k, self.let(T.int32(_LEAST_RANK))
        high = self.let(T.Select(k > 0, self._rank(self.largest) + 1, low))
        with T.While(low + 1 < high):
            gap = self.let(high.astype("int64") - low.astype("int64"))
            pivots = [self.let((low.astype("int64") + gap * nth // 4).astype("int32")) for nth in (1, 2, 3)]

            def reached(logit: ir.Expr, _: ir.Expr) -> Values:
                rank = self._rank(logit)
                return [(rank >= pivot).astype("int32") for pivot in pivots]

            counts = self.sweeps.reduce([T.int32(0)] * len(pivots), reached, added)
            for pivot, count in zip(pivots, counts, strict=True):
                assign(low, T.Select(count >= k, pivot, low))
                assign(high, T.Select(count <= k, T.min(pivot, high), high))
        return low

    def _draw(self, token: ir.Expr) -> None:
        in_top_k = self._least_of_top_k()
        least, is_open = self.let(in_top_k), self.let(T.int32(1))

        def arrival(logit: ir.Expr, own: ir.Expr) -> Values:
            score = self.let(T.float32("-inf"))
            with when(self._rank(logit) >= least):
                assign(score, self._scaled(logit) - tirx.log(self._time(own)))
            return score, own

        def masses(logit: ir.Expr, _: ir.Expr) -> Values:
            rank, weight = self._rank(logit), self.let(self.sweeps.exp(self._scaled(logit)))
            return [T.Select(rank >= bound, weight, _zero()) for bound in (least, in_top_k)]

        with T.While(is_open != 0):
            assign(token, self.sweeps.reduce(_nobody(), arrival, greatest)[1])
            assign(least, self._rank(self.sweeps.logit(token)) + 1)
            assign(is_open, T.int32(0))
            with when(self.settings.top_p < T.float32(1)):
                likelier, whole = self.sweeps.reduce([_zero()] * 2, masses, added)
                is_excluded = T.And(likelier > _zero(), likelier >= self.settings.top_p * whole)
                assign(is_open, is_excluded.astype("int32"))

    def emit(self, writes: ir.Expr) -> None:
        sweeps = self.sweeps
        self.largest, token = sweeps.reduce(_nobody(), lambda logit, own: (logit, own), greatest)
        (total,) = sweeps.reduce([_zero()], lambda logit, _: [sweeps.exp(logit - self.largest)], added)
        with when(T.And(self.settings.inverse_temperature > _zero(), total >= T.float32(1))):  # so no NaN
            self._draw(token)
        logprob = self.let(sweeps.logit(token) - self.largest) - tirx.log(total)
        with when(writes):
            assign(self.tensors["chosen"][2 * self.row], token)
            assign(self.tensors["chosen"][2 * self.row + 1], T.reinterpret("int32", logprob))


def cpu_variant(vocabulary: int) -> Variant:
    def emit(tensors: Tensors) -> None:
        with T.parallel(tensors.m) as row:
            _Sampler(tensors, row, Sweeps(tensors["logits"], row, vocabulary)).emit(tirx.const(True))

    return Variant("cpu_sample", "scalar", lambda tensors: function(lambda: emit(tensors)), "cpu_sample")


def gpu_variant(vocabulary: int) -> Variant:
    def emit(tensors: Tensors) -> None:
        ptx.enter_device()
        row, thread = named("row", T.cta_id([tensors.m])), named("thread", T.thread_id([THREADS]))
        _Sampler(tensors, row, BlockSweeps(tensors["logits"], row, vocabulary, thread)).emit(thread == 0)

    return Variant("cuda_sample", "shfl.bfly", lambda tensors: function(lambda: emit(tensors)), "cuda_sample")
