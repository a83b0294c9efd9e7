"""Reads the FP8 layers of a checkpoint, as codes and scales."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..numerics.formats import E2M1, E4M3, E5M2, E8M0
from ..numerics.scaling import Encoding, scaling_name
from ..quantization.scheme import Scheme
from ..quantization.stacks import joined, matrix_rows, stack_encoding
from ..quantization.weights import Prequantized
from ..runtime.quantized import QuantizedTensor
from .experts import StackKeys
from .hub import PACKED, Checkpoint
from .layouts import Layout, Stored

_FORMATS = {"F8_E4M3": E4M3, "F8_E5M2": E5M2, PACKED: E2M1}
_WEIGHT_SCALES, _INPUT_SCALES = ("weight_scale", "weight_scale_inv"), ("input_scale", "activation_scale")
_ZERO_POINTS = "weight_zero_point", "input_zero_point"
_KNOWN = "weight", "bias", "input_scale_ub", "weight_shape", *_WEIGHT_SCALES, *_INPUT_SCALES, *_ZERO_POINTS
# ModelOpt's, and the inverse that compressed-tensors stores.
_TENSOR_SCALES = "weight_scale_2", "weight_global_scale"
_KV_SCALES = "k_scale", "v_scale", "kv_scale", "output_scale"


def _scale_key(checkpoint: Checkpoint, prefix: str, names: tuple[str, ...]) -> str:
    found = [key for name in names if (key := f"{prefix}.{name}") in checkpoint.entries]
    if len(found) != 1:
        path, problem = checkpoint.entries[f"{prefix}.weight"].path, "both" if found else "neither"
        wanted = (" and " if found else " nor ").join(f"{prefix}.{name}" for name in names)
        raise ValueError(f"{prefix}.weight in {path} is FP8, and the checkpoint has {problem} {wanted}")
    return found[0]


def _weight_scale(checkpoint: Checkpoint, key: str, encoding: Encoding, shape: tuple[int, ...]) -> Tensor:
    """Widening to float32 is exact. Producers add or drop axes of size 1."""
    scale, grid, where = (
        checkpoint.read(key),
        (*shape[:-2], *encoding.grid(*shape[-2:])),
        f"{key} in {checkpoint.entries[key].path}",
    )
    if [size for size in scale.shape if size != 1] != [size for size in grid if size != 1]:
        raise ValueError(
            f"{where} has the shape {tuple(scale.shape)}, but a weight of {shape} "
            f"that is scaled by {scaling_name(encoding.scaling)} needs {grid}"
        )
    coded = getattr(torch, (encoding.scale_format or E8M0).name)
    scale = scale.view(coded) if scale.dtype == torch.uint8 else scale
    if not scale.is_floating_point() or (encoding.scale_format and scale.dtype != coded):
        raise ValueError(f"{where} cannot be a scale of the dtype {scale.dtype}")
    if not scale.float().isfinite().all():
        raise ValueError(f"{where} holds NaN or infinity")
    return (scale if encoding.scale_format else scale.float()).reshape(grid).clone()


def _lone_scales(
    checkpoint: Checkpoint, weight_key: str, names: tuple[str, ...] = _INPUT_SCALES
) -> list[float]:
    """A whole stack may have one for each expert."""
    key = _scale_key(checkpoint, weight_key.removesuffix(".weight"), names)
    scales, counts = (
        checkpoint.read(key).float().flatten().tolist(),
        checkpoint.entries[weight_key].shape[:-2],
    )
    if len(scales) not in (1, *counts) or not all(0 < scale < float("inf") for scale in scales):
        raise ValueError(f"{key} in {checkpoint.entries[key].path} must be one positive number")
    return [1 / scale for scale in scales] if key.endswith(_TENSOR_SCALES[1]) else scales


def _scheme(checkpoint: Checkpoint, layout: Layout, key: str, names: Sequence[str]) -> Scheme:
    scale_key = _scale_key(checkpoint, key.removesuffix(".weight"), _WEIGHT_SCALES)
    has_one_scale = set(checkpoint.entries[scale_key].shape[-2:]) <= {1}
    return layout.scheme(
        Stored(names, _FORMATS[checkpoint.entries[key].dtype], has_one_scale, checkpoint.is_ours)
    )


def _matrices(checkpoint: Checkpoint, key: str, encoding: Encoding) -> Iterator[QuantizedTensor]:
    """The key's one matrix, or each matrix of its stack. Their codes are maps of the file."""
    entry, scale_key = (
        checkpoint.entries[key],
        _scale_key(checkpoint, key.removesuffix(".weight"), _WEIGHT_SCALES),
    )
    scales = _weight_scale(checkpoint, scale_key, encoding, entry.shape)
    seconds = _lone_scales(checkpoint, key, _TENSOR_SCALES) if encoding.has_tensor_scale else []
    if not seconds and (
        strays := [x for x in _TENSOR_SCALES if key.removesuffix("weight") + x in checkpoint.entries]
    ):
        raise ValueError(f"{key} in {entry.path} has a {strays[0]}, which its config does not call for")
    for nth, place in enumerate(np.ndindex(entry.shape[:-2])):
        data = checkpoint.read(key)[place]
        if (
            data.numel()
            and not encoding.packed
            and (data.view(torch.uint8) & 0x7F).max() > encoding.format._max_code
        ):
            raise ValueError(f"{key} in {entry.path} holds NaN or infinity")
        second = torch.tensor(seconds[nth % len(seconds)], dtype=torch.float32) if seconds else None
        how = encoding.format, encoding.scaling
        yield QuantizedTensor(
            checkpoint.read(key)[place], scales[place], *how, packed=encoding.packed, tensor_scale=second
        )


def read_layer(checkpoint: Checkpoint, layout: Layout, key: str, name: str) -> Prequantized:
    """`key` is that of its weight, and `name` is the layer's in the model."""
    scheme = _scheme(checkpoint, layout, key, (name, key.removesuffix(".weight")))
    (weight,) = _matrices(checkpoint, key, scheme.weights)
    return Prequantized(scheme, weight, _lone_scales(checkpoint, key)[0] if scheme.is_static else None)


def read_stack(checkpoint: Checkpoint, layout: Layout, stack: StackKeys, name: str) -> Prequantized:
    """`name` is the stack's in the model."""
    if wide := [key for key in stack.keys if checkpoint.entries[key].dtype not in _FORMATS]:
        raise ValueError(f"{wide[0]} is wide, and others of {name} are FP8: all must be quantized alike")
    scheme, *others = {_scheme(checkpoint, layout, key, stack.names(name, key)): None for key in stack.keys}
    if others:
        raise ValueError(f"the experts in {name} must be quantized alike, not as {scheme} and as {others[0]}")
    matrices = (each for key in stack.keys for each in _matrices(checkpoint, key, scheme.weights))
    encoding = stack_encoding(scheme.weights, matrix_rows(name, stack.shape[1]))
    weight = joined(matrices, stack.shape, encoding, torch.empty(0))
    scales = (
        {scale for key in stack.keys for scale in _lone_scales(checkpoint, key)} if scheme.is_static else ()
    )
    if len(scales) > 1:
        warnings.warn(
            f"in {checkpoint.name}, a layer's experts all get the largest of their input scales", stacklevel=1
        )
    return Prequantized(scheme, weight, max(scales, default=None))


def _check_tensors(checkpoint: Checkpoint, layout: Layout, quantized: list[str]) -> None:
    """Refuses whatever would change the result if it were ignored."""
    prefixes = {key.removesuffix(".weight") for key in quantized}
    if state := [key for key in checkpoint.entries if key.endswith(".weight_data")]:
        raise ValueError(
            f"{state[0]} is part of a layer's state, and not of a checkpoint: call quantize_ on a new model "
            "with the same recipe, and then load_state_dict"
        )
    if quantized and not layout.method:
        raise ValueError(f"{quantized[0]} is FP8, but {layout.path} has no quantization_config")
    if layout.method and not quantized:
        raise ValueError(f"{layout.path} has a quantization config, but no weight is FP8: that is not read")
    for key, entry in checkpoint.entries.items() if quantized else ():
        prefix, _, part = key.rpartition(".")
        is_unknown = part not in (*_KNOWN, *_KV_SCALES, *_TENSOR_SCALES, "input_global_scale") or (
            part in _ZERO_POINTS and checkpoint.read(key).float().any()
        )
        if is_unknown if prefix in prefixes else part in (*_WEIGHT_SCALES, "weight_packed"):
            raise ValueError(f"{key} in {entry.path} belongs to a kind of quantization that is not read")
    if quantized and any(key.rpartition(".")[2] in _KV_SCALES for key in checkpoint.entries):
        warnings.warn(f"{checkpoint.name} has scales for an FP8 KV cache, which are not used", stacklevel=1)


def fp8_weights(checkpoint: Checkpoint, layout: Layout) -> list[str]:
    """The keys of the quantized weights."""
    quantized = [
        key
        for key, entry in checkpoint.entries.items()
        if entry.dtype in _FORMATS and not key.endswith((*_ZERO_POINTS, *_WEIGHT_SCALES))
    ]
    _check_tensors(checkpoint, layout, quantized)
    return quantized
