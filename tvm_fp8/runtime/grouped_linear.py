"""`grouped_linear`: a linear layer for each group of rows."""

from typing import Any

import numpy as np

from ..ops import GroupedLinear
from ..schedules.core.groups import MOST_GROUPS
from ..schedules.core.records import Folder
from . import repeats
from .kernels import planners, run
from .linear import checked_operands
from .quantized import QuantizedTensor
from .tensors import Tensor, require_same_device, wrap


def plan_grouped_linear(
    x: Any, w: QuantizedTensor, ends: Any, bias: Any = None, out_dtype: Any = "float32"
) -> tuple[GroupedLinear, int, dict[str, Tensor]]:
    """Checks the arguments of `grouped_linear`, and gives its operator, the rows and the input tensors."""
    dense, m, inputs = checked_operands(x, w, bias, out_dtype, ("groups", "N", "K"))
    if len(inputs["x"].shape) != 2:
        raise ValueError(f"x must have the shape (rows, K), not {inputs['x'].shape}")
    if not 1 <= (groups := w.shape[0]) <= MOST_GROUPS:
        raise ValueError(f"w must have 1 to {MOST_GROUPS} groups, not {groups}")
    limits = wrap(ends, "ends")
    limits.require_dtype(["int32"])
    if limits.shape != (groups,):
        raise ValueError(f"ends must have the shape ({groups},) to match w, not {limits.shape}")
    require_same_device(*inputs.values(), limits)
    if limits.device.kind == "cpu":
        _check_ends(limits.numpy(), m)
    op, inputs["ends"] = GroupedLinear(**vars(dense), groups=groups), limits
    return op, m, {name: inputs[name] for name in op.inputs}


def _check_ends(ends: np.ndarray, rows: int) -> None:
    if len(falls := np.flatnonzero(np.diff(ends.astype(np.int64), prepend=0) < 0)):
        raise ValueError(
            f"ends must rise from 0, as sums of counts do, but ends[{falls[0]}] is {ends[falls[0]]}"
        )
    if ends[-1] > rows:
        raise ValueError(f"the last of ends is {ends[-1]}, but x has only {rows} rows")


def grouped_linear(
    x: Any,
    w: QuantizedTensor,
    ends: Any,
    bias: Any = None,
    out_dtype: Any = "float32",
    *,
    records: Folder = None,
) -> Any:
    """`x[ends[g - 1] : ends[g]] @ w[g].T + bias[g]` for each group g, in one tensor of the same kind as `x`.

    `x` has the shape (rows, K) and is a QuantizedTensor, or a plain tensor for weight-only FP8. `w` has the
    shape (groups, N, K), and `bias` (groups, N). `ends` is int32, on the device of `x`. Rows past the last
    end come out as zero. Ends that fall, or that pass the rows, are an error on the CPU. A GPU takes them as
    the end before, or as the last row. `records` is the `work_dir` of a tuning run.
    """
    try:
        key, values = repeats.describe([x, w, ends, bias])
        key += grouped_linear, out_dtype, records
        if (repeat := repeats.known.get(key)) and (outputs := repeat.run(values)):
            return outputs[0]
    except repeats.UNUSUAL:
        key = None
    op, m, inputs = plan_grouped_linear(x, w, ends, bias, out_dtype)
    tensors = inputs | {"out": inputs["x"].new((m, op.n), op.out_dtype)}
    run(op, [m], tensors, records)
    if inputs["x"].device.kind == "cuda":  # a CPU's ends are checked in every call
        repeats.remember(key, op, [m], tensors, len(inputs), records)
    return tensors["out"].value


planners[grouped_linear] = plan_grouped_linear
