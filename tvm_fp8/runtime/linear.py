"""`linear`: x @ w.T + bias, with quantized weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from ..lowering.paths import Path
from ..lowering.targets import check_cast
from ..ops import Linear
from ..ops.operands import HeldAs
from ..schedules.core.formula import Activation, Draft, Formula, Source
from ..schedules.core.records import Folder
from ..schedules.core.tensors import FLOAT_DTYPES
from ..schedules.gemm.problem import Accumulate
from . import repeats
from .kernels import matrix_shape, planners, run, target_of
from .quantized import QuantizedTensor
from .tensors import Tensor, require_same_device, wrap


def dtype_name(dtype: object) -> str:
    """The name of a dtype that is given as a string, a NumPy type or a torch dtype."""
    return np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def _epilogue(activation: Activation | None, residual: Tensor | None) -> Formula | None:
    if activation is None and residual is None:
        return None
    draft = Draft()
    value = draft.do("product")
    if activation:
        value = draft.activate(activation, value)
    if residual:
        draft.do("add", value, draft.load(Source("residual", residual.dtype, residual.shape[-1])))
    return draft.formula()


def checked_operands(
    x: Any, w: QuantizedTensor, bias: Any, out_dtype: Any, axes: Sequence[str] = ("N", "K")
) -> tuple[Linear, int, dict[str, Tensor]]:
    """Gives the operator with no options, M and the input tensors. `axes` names those of w."""
    layout = f"({', '.join(axes)})"
    if not isinstance(w, QuantizedTensor):
        raise TypeError(f"w must be a QuantizedTensor, not {type(w).__name__}: pass quantize(w)")
    if len(w.shape) != len(axes):
        raise ValueError(f"w must have the shape {layout}, not {w.shape}")
    if dtype_name(out_dtype) not in FLOAT_DTYPES:
        raise ValueError(f"out_dtype must be one of {', '.join(FLOAT_DTYPES)}, not {out_dtype!r}")
    if isinstance(x, QuantizedTensor):
        inputs = x._operands("x")
    else:
        inputs = {"x": wrap(x, "x")}
        if inputs["x"].dtype.startswith("float8"):
            raise TypeError("x is FP8 with no scale: pass QuantizedTensor(x, scale, format, scaling)")
        inputs["x"].require_dtype(FLOAT_DTYPES)
    inputs |= w._operands("w")
    (m, _), (n, k) = matrix_shape(inputs["x"]), w.shape[-2:]
    if x.shape[-1] != k:
        raise ValueError(
            f"x has the shape {tuple(x.shape)} and w has {w.shape}: their last dimensions must "
            f"be equal, since w is {layout} as in torch.nn.Linear"
        )
    if bias is not None:
        inputs["bias"] = wrap(bias, "bias")
        inputs["bias"].require_dtype(FLOAT_DTYPES)
        if inputs["bias"].shape != w.shape[:-1]:
            raise ValueError(
                f"bias must have the shape {w.shape[:-1]} to match w, not {inputs['bias'].shape}"
            )
    x_as: HeldAs = x._encoding if isinstance(x, QuantizedTensor) else inputs["x"].dtype
    bias_dtype = None if bias is None else inputs["bias"].dtype
    return Linear(n, k, x_as, w._encoding, bias_dtype, dtype_name(out_dtype)), m, inputs


def plan_linear(
    x: Any,
    w: QuantizedTensor,
    bias: Any = None,
    out_dtype: Any = "float32",
    accumulate: Accumulate = "float32",
    *,
    cast: Path | None = None,
    activation: Activation | None = None,
    residual: Any = None,
) -> tuple[Linear, int, dict[str, Tensor]]:
    """Checks the arguments of `linear`, and gives its operator, M and input tensors."""
    op, m, inputs = checked_operands(x, w, bias, out_dtype)
    if accumulate not in get_args(Accumulate):
        raise ValueError(f"accumulate must be 'float32' or 'fast', not {accumulate!r}")
    if activation not in (None, *get_args(Activation)):
        raise ValueError(f"activation must be one of {', '.join(get_args(Activation))}, not {activation!r}")
    if residual is not None:
        inputs["residual"] = wrap(residual, "residual")
        inputs["residual"].require_dtype(FLOAT_DTYPES)
        if inputs["residual"].shape != (shape := (*inputs["x"].shape[:-1], op.n)):
            raise ValueError(f"residual must have the result's shape {shape}, not {inputs['residual'].shape}")
    require_same_device(*inputs.values())
    if cast is not None:
        check_cast(cast, target_of(inputs["x"].device))
    epilogue = _epilogue(activation, inputs.get("residual"))
    return dataclasses.replace(op, accumulate=accumulate, cast=cast, epilogue=epilogue), m, inputs


def linear(
    x: Any,
    w: QuantizedTensor,
    bias: Any = None,
    out_dtype: Any = "float32",
    accumulate: Accumulate = "float32",
    *,
    cast: Path | None = None,
    activation: Activation | None = None,
    residual: Any = None,
    records: Folder = None,
) -> Any:
    """`activation(x @ w.T + bias) + residual`, in a tensor of the same kind as `x`, on the same device.

    `x` has the shape (..., K) and is a QuantizedTensor, or a plain tensor for weight-only FP8.
    `w` has the shape (N, K). On Hopper, `accumulate="fast"` leaves the whole sum to the tensor
    cores, which keep about 14 bits; the default moves it to float32 every 128 products.
    `cast` forces a path to a GPU's tensor cores: "register", "shared", "direct" or "native".
    `activation` is "relu", "gelu", "gelu_tanh" or "silu". The result is rounded once, at the end.
    `records` is the `work_dir` of a tuning run.
    """
    try:
        if isinstance(x, QuantizedTensor):
            values, held_as = x._parts + w._parts, x._encoding.key
        else:
            values, held_as = [x, *w._parts], x.dtype
        key: Any = values[0].shape, values[0].device, held_as, w._data.shape, w._encoding.key
        key += out_dtype, accumulate, cast, activation, records, bias is not None and bias.dtype
        if bias is not None:
            values.append(bias)
        if residual is not None:
            values.append(residual)
            key += residual.shape, residual.dtype
        if (repeat := repeats.known.get(key)) and (outputs := repeat.run(values)):
            return outputs[0]
    except repeats.UNUSUAL:
        key = None
    op, m, inputs = plan_linear(
        x, w, bias, out_dtype, accumulate, cast=cast, activation=activation, residual=residual
    )
    tensors = inputs | {"out": inputs["x"].new((*inputs["x"].shape[:-1], op.n), op.out_dtype)}
    run(op, [m], tensors, records)
    repeats.remember(key, op, [m], tensors, len(inputs), records)
    return tensors["out"].value


planners[linear] = plan_linear
