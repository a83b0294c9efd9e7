"""Our schemes as compressed-tensors' quantization config."""

from collections.abc import Mapping
from typing import Any

import torch

from ..numerics.formats import E2M1, E4M3
from ..numerics.scaling import Encoding
from ..quantization.scheme import Scheme
from .names import FileNames

# The layout has no field for how a dynamic scale is rounded, so that goes among the observer's options.
SCALING_NOTE = "tvm_fp8_scaling"


def _args_of(encoding: Encoding, is_weight: bool, is_dynamic: bool) -> dict[str, Any]:
    args: dict[str, Any] = {
        "num_bits": encoding.format.bits,
        "type": "float",
        "symmetric": True,
        "dynamic": is_dynamic,
    }
    if encoding.has_tensor_scale:
        args |= dict.fromkeys(("scale_dtype", "zp_dtype"), "torch.float8_e4m3fn")
        return args | {"strategy": "tensor_group", "group_size": encoding.block[1]}
    rows, columns = encoding.block
    if columns is None:
        return args | {"strategy": "tensor" if rows is None else "channel" if is_weight else "token"}
    if rows == 1:
        if encoding.scale_format:
            args |= dict.fromkeys(("scale_dtype", "zp_dtype"), "torch.uint8")
        if encoding.scale_rounding == "up" or (is_dynamic and encoding.scale_rounding != "nearest"):
            args["observer_kwargs"] = {SCALING_NOTE: encoding.scaling}
        return args | {"strategy": "group", "group_size": columns}
    if not is_weight:
        raise ValueError("compressed-tensors has no scales that several tokens share: use a block of one row")
    return args | {"strategy": "block", "block_structure": [rows, columns]}


def config_group(scheme: Scheme) -> dict[str, Any]:
    """Raises an error for a scheme that the layout cannot hold."""
    if (weights := scheme.weights).format == E2M1 and weights.scale_format and not scheme.activations:
        storage = "nvfp4-pack-quantized" if weights.has_tensor_scale else "mxfp4-pack-quantized"
        return {"weights": _args_of(weights, True, False), "input_activations": None, "format": storage}
    for encoding in filter(None, (weights, scheme.activations)):
        if encoding.format != E4M3 or encoding.has_tensor_scale:
            raise ValueError(
                f"compressed-tensors holds e4m3, and weight-only MXFP4 and NVFP4, not {encoding}"
            )
    if scheme.limit:
        raise ValueError("compressed-tensors has no upper bound for activations, as fbgemm_fp8 does")
    x, storage = scheme.activations, "float-quantized" if scheme.activations else "naive-quantized"
    return {
        "weights": _args_of(scheme.weights, is_weight=True, is_dynamic=False),
        "input_activations": x and _args_of(x, is_weight=False, is_dynamic=not scheme.is_static),
        "format": "mxfp8-quantized" if scheme.weights.scale_format else storage,
    }


def compressed_tensors_config(
    layers: Mapping[str, Scheme], names: FileNames, dtype: torch.dtype, is_sentence_model: bool = False
) -> dict[str, Any]:
    """`dtype` is that of the model's other weights."""
    schemes, groups = list(dict.fromkeys(layers.values())), {}
    for nth, scheme in enumerate(schemes):
        own = [each for name in layers if layers[name] == scheme for each in names.both(name)]
        groups[f"group_{nth}"] = {"targets": own if len(schemes) > 1 else ["Linear"], **config_group(scheme)}
    storages = {group["format"] for group in groups.values()}
    # Otherwise transformers widens the weights in a hook, which sentence-transformers bypasses, and which
    # makes bfloat16 of MX whatever the model's dtype.
    at_once = is_sentence_model or (
        any(each.startswith(("mx", "nv")) for each in storages) and dtype != torch.bfloat16
    )
    return ({"dequantize": True} if at_once else {}) | {
        "quant_method": "compressed-tensors",
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": names.wide(layers),
    }
