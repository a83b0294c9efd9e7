"""The arithmetic of an online softmax on a GPU. Logits are in base 2, which the hardware raises directly."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir
from tvm.script import tirx as T

from ...intrinsics import ptx
from ...intrinsics.floats import LOG2_E, exp2, reciprocal
from ...intrinsics.ptx import bind, emit, register
from .sequences import Sequence as KeySequence
from .sequences import Sequences

MINUS_INFINITY = T.reinterpret("float32", T.uint32(0xFF800000))
NAN = T.reinterpret("float32", T.uint32(0x7FC00000))


def across_quad(value: ir.Expr, combine: Callable[[ir.Expr, ir.Expr], ir.Expr]) -> ir.Expr:
    """Reduces over the four lanes that share a row of a fragment."""
    return ptx.among_lanes(value, combine, 4)


def tree(combine: Callable[[ir.Expr, ir.Expr], ir.Expr], values: Sequence[ir.Expr]) -> ir.Expr:
    """Reduces in four chains, so that an instruction need not wait for the one before."""
    chains = [bind(functools.reduce(combine, values[start::4])) for start in range(min(4, len(values)))]
    return bind(functools.reduce(combine, chains))


def capped(argument: ir.Expr, largest_logit: float) -> ir.Expr:
    """The hardware's own tanh has only 11 bits, too few for a cap of 50."""
    tanh = T.float32(1) - T.float32(2) * reciprocal(exp2(argument * T.float32(2 * LOG2_E)) + T.float32(1))
    return tanh * T.float32(largest_logit)


def in_base_2(bias: ir.Expr) -> ir.Expr:
    """The bias is rounded before it is added to a logit, so that equal huge biases give equal sums."""
    result = register("float32")
    emit("mul.rn.f32", result, bias, T.float32(LOG2_E))
    return result


def normalizer(
    sequences: Sequences, sequence: KeySequence, head: Any, top: ir.Expr, total: ir.Expr
) -> ir.Expr:
    """The factor from a row's weighted sum to its output. The weights, 2^(logit - top), add up to `total`."""
    if sequences.problem.sinks_dtype:
        total = bind(total + exp2(sequences.load(sequences.tensors["sinks"], head) * T.float32(LOG2_E) - top))
    return bind(T.Select(total == T.float32(0), T.float32(0), reciprocal(total)) * sequence.validity)
