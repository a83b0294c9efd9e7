"""`attention`, on plain or quantized operands."""

import numbers
from typing import Any

from ..ops import Attention
from ..ops.attention import LENGTH_DTYPES
from ..schedules.core.records import Folder
from ..schedules.core.tensors import FLOAT_DTYPES
from . import repeats
from .kernels import matrix_shape, planners, run
from .linear import dtype_name
from .quantized import QuantizedTensor
from .tensors import Tensor, require_same_device, wrap


def _number(name: str, value: Any, kind: type) -> Any:
    is_integer = kind is int
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, numbers.Integral if is_integer else numbers.Real)
    ):
        raise TypeError(f"{name} must be {'an integer' if is_integer else 'a number'} or None, not {value!r}")
    return None if value is None else kind(value)


def _vector(value: Any, name: str, size: int, each: str, dtypes: tuple[str, ...]) -> dict[str, Tensor]:
    if value is None:
        return {}
    tensor = wrap(value, name)
    tensor.require_dtype(dtypes)
    if tensor.shape != (size,):
        raise ValueError(f"{name} must have the shape ({size},), one for each {each}, not {tensor.shape}")
    return {name: tensor}


def _operand(value: Any, name: str) -> dict[str, Tensor]:
    if isinstance(value, QuantizedTensor):
        if value.packed:
            raise ValueError(f"{name} is packed, and attention takes a byte for each code")
        tensors = {name: wrap(value.data, name), f"{name}_scale": wrap(value.scale, f"{name}.scale")}
    else:
        tensors = {name: wrap(value, name)}
        if tensors[name].dtype.startswith("float8"):
            raise TypeError(
                f"{name} is FP8 with no scale: pass QuantizedTensor({name}, scale, format, scaling)"
            )
    if len(tensors[name].shape) != 4:
        raise ValueError(
            f"{name} must have the shape (batch, tokens, heads, width), not {tensors[name].shape}"
        )
    matrix_shape(tensors[name])
    return tensors


def plan_attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    lengths: Any = None,
    out_dtype: Any = "float32",
) -> tuple[Attention, int, int, int, dict[str, Tensor]]:
    """Checks the arguments of `attention`, and gives its operator, queries, keys, batch and input tensors."""
    inputs = _operand(q, "q") | _operand(k, "k") | _operand(v, "v")
    (batch, queries, heads, width), (k_batch, keys, kv_heads, k_width) = inputs["q"].shape, inputs["k"].shape
    if (k_batch, k_width) != (batch, width):
        raise ValueError(
            f"k has the shape {inputs['k'].shape}, but q has a batch of {batch} and a width of {width}"
        )
    if inputs["v"].shape != inputs["k"].shape:
        raise ValueError(f"v has the shape {inputs['v'].shape}, but k has {inputs['k'].shape}")
    if causal not in (False, True):
        raise TypeError(f"causal must be True or False, not {causal!r}")
    inputs |= _vector(sinks, "sinks", heads, "head", FLOAT_DTYPES)
    inputs |= _vector(lengths, "lengths", batch, "sequence", LENGTH_DTYPES)
    require_same_device(*inputs.values())
    held_as = [
        each._encoding if isinstance(each, QuantizedTensor) else inputs[name].dtype
        for name, each in zip("qkv", (q, k, v), strict=True)
    ]
    op = Attention(
        heads,
        kv_heads,
        width,
        held_as[0],
        held_as[1],
        held_as[2],
        dtype_name(out_dtype),
        max(width, 1) ** -0.5 if scale is None else _number("scale", scale, float),
        bool(causal),
        _number("window", window, int),
        _number("softcap", softcap, float),
        sinks_dtype=None if sinks is None else inputs["sinks"].dtype,
        lengths_dtype=None if lengths is None else inputs["lengths"].dtype,
    )
    on_host = (
        inputs["lengths"].numpy().tolist() if lengths is not None and inputs["q"].device.kind == "cpu" else []
    )
    if bad := [length for length in on_host if not 0 <= length <= keys]:
        raise ValueError(f"lengths holds {bad[0]}, but k has {keys} tokens")
    return op, queries, keys, batch, inputs


def run_attention(op: Attention, inputs: dict[str, Tensor], records: Folder = None, key: Any = None) -> Any:
    """Runs attention, with or without pages, on checked inputs. A call with a `key` may be repeated."""
    sizes = op.sizes_in({name: tensor.shape for name, tensor in inputs.items()})
    outputs = {
        name: inputs["q"].new(*each) for name, each in op.operands(*sizes).items() if name in op.outputs
    }
    run(op, sizes, inputs | outputs, records)
    repeats.remember(key, op, sizes, inputs | outputs, len(inputs), records)
    return outputs["out"].value


def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    lengths: Any = None,
    out_dtype: Any = "float32",
    *,
    records: Folder = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` for each head, in a tensor of the same kind as `q`, on the same device.

    Operands are (batch, tokens, heads, width), and `k` and `v` may have fewer heads than `q`. All are plain,
    or `k` and `v` are QuantizedTensors, or all three are, by "row" or by "tensor". With `causal`, the queries
    are the last tokens. With `window`, a query sees itself and the `window - 1` keys before. `softcap` turns
    a logit x into `softcap * tanh(x / softcap)`. `sinks` has a logit for each head, which joins the softmax's
    sum and has no value. `lengths` has each sequence's number of keys. A query with no keys gives zeros.
    """
    options = causal, scale, window, softcap
    try:
        key, values = repeats.describe((q, k, v, sinks, lengths))
        key += *options, *map(type, options), out_dtype, records  # 1 equals True, which is no window
        if lengths is not None and lengths.is_cpu:
            key = None  # their values are checked too
        elif (repeat := repeats.known.get(key)) and (outputs := repeat.run(values)):
            return outputs[0]
    except repeats.UNUSUAL:
        key = None
    op, *_, inputs = plan_attention(q, k, v, *options, sinks, lengths, out_dtype)
    return run_attention(op, inputs, records, key)


planners[attention] = plan_attention
