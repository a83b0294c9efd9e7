"""What each producer's quantization config says of a layer."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..numerics.formats import Format
from ..numerics.scaling import Encoding, Scaling, check_scaling, stored_scaling
from ..quantization.scheme import Scheme
from .config import SCALING_NOTE
from .hub import Checkpoint, read_json

Config = Mapping[str, Any]

_MODELOPT_FILE = "hf_quant_config.json"
_WEIGHT_ONLY = "the checkpoint quantizes the activations of four-bit layers too: here they stay wide"
# The scaling of the weights and of the activations, and whether the latter's scales are static.
_MODELOPT: dict[str, tuple[Scaling, Any, bool]] = {
    "FP8": ("tensor", "tensor", True),
    "FP8_PER_CHANNEL_PER_TOKEN": ("row", "row", False),
    "FP8_PB_WO": ((128, 128), None, False),
    "MXFP8": ("mx", "mx-up", False),
}
# The scaling of four-bit weights, and whether the activations are quantized too.
_MODELOPT_FP4 = {
    **dict.fromkeys(("NVFP4", "W4A8_NVFP4_FP8"), ("nvfp4", True)),
    **dict.fromkeys(("MXFP4", "W4A8_MXFP4_FP8"), ("mx", True)),
    "W4A16_NVFP4": ("nvfp4", False),
    "W4A16_MXFP4": ("mx", False),
}
_STRATEGIES: dict[str, Scaling] = {"tensor": "tensor", "channel": "row", "token": "row"}
_POWERS_OF_TWO = {("ue8m0", (1, 128)): "ue8m0", ("ue8m0", (1, 32)): "mx-up"}
_ARGS = {
    *("num_bits", "type", "symmetric", "group_size", "strategy", "block_structure", "sub_block_structure"),
    *("dynamic", "actorder", "scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
}
_FP8, _MX = {"type": "float"}, {"type": "float", "group_size": 32, "scale_dtype": "uint8"}
_MXFP4 = _MX | {"num_bits": 4}
_NVFP4 = {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_PRESETS = {
    name: {"weights": _FP8 | weights, "input_activations": x and _FP8 | x}
    for name, (weights, x) in dict[str, tuple[Any, Any]](
        FP8=({}, {"dynamic": False}),
        FP8_DYNAMIC=({"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
        FP8_BLOCK=(
            {"strategy": "block", "block_structure": [128, 128]},
            {"group_size": 128, "dynamic": True},
        ),
        MXFP8=(_MX, _MX | {"dynamic": True}),
        MXFP8A16=(_MX, None),
        MXFP4=(_MXFP4, _MXFP4 | {"dynamic": True}),
        MXFP4A16=(_MXFP4, None),
        NVFP4=(_NVFP4, _NVFP4 | {"dynamic": "local"}),
        NVFP4A16=(_NVFP4, None),
    ).items()
}


class Stored(NamedTuple):
    """A layer, as far as its tensors tell."""

    names: Sequence[str]  # in the model and in the files, which transformers may have renamed
    format: Format
    has_one_scale: bool
    is_ours: bool  # `quantize_checkpoint` wrote it, so its MX scales follow the OCP's rule


def _scheme(layer: Stored, weights: Any, activations: Any, is_static: bool, limit: Any = None) -> Scheme:
    if layer.format.bits != 8:
        raise NotImplementedError(f"an 8-bit scheme for {layer.names[0]}, whose weight has four bits")
    x = None if activations is None else Encoding(layer.format, stored_scaling(activations))
    return Scheme(Encoding(layer.format, check_scaling(weights)), x, is_static, limit)


def _four_bits(layer: Stored, weights: Any, has_activations: bool) -> Scheme:
    if layer.format.bits != 4:
        raise NotImplementedError(f"a four-bit scheme for {layer.names[0]}, whose weight has eight bits")
    if has_activations:
        warnings.warn(_WEIGHT_ONLY, stacklevel=1)
    return Scheme(Encoding(layer.format, check_scaling(weights), packed=True), None)


def _mxfp4(config: Config, layer: Stored) -> Scheme:
    return _four_bits(layer, "mx", False)


def _fp8(config: Config, layer: Stored) -> Scheme:
    """transformers takes a missing block size for 128 x 128, and vLLM for a scale on the whole tensor."""
    block = config.get("weight_block_size", None if layer.has_one_scale else (128, 128))
    kind = config.get("activation_scheme", "dynamic").lower()
    if kind not in ("dynamic", "static"):
        raise NotImplementedError(f"the activation_scheme {kind!r}")
    dynamic: Any = (1, block[1]) if block else "row"
    if (scale_format := config.get("scale_fmt") or "float") != "float" and kind == "dynamic":
        if (scale_format, dynamic) not in _POWERS_OF_TWO:
            raise NotImplementedError(f"the scale_fmt {scale_format!r} with the block {block}")
        dynamic = _POWERS_OF_TWO[scale_format, dynamic]
    return _scheme(layer, block or "tensor", "tensor" if kind == "static" else dynamic, kind == "static")


def _fbgemm(config: Config, layer: Stored) -> Scheme:
    limit = config.get("activation_scale_ub", 1200.0)
    if limit is not None and not float(limit) > 0:
        raise NotImplementedError(f"the activation_scale_ub {limit!r}")
    return _scheme(layer, "row", "row", False, limit and float(limit))


def _modelopt(config: Config, layer: Stored) -> Scheme:
    config = config.get("quantization", config)
    own = [
        config["quantized_layers"][each] for each in layer.names if each in config.get("quantized_layers", ())
    ]
    algorithm = (own[0] if own else config)["quant_algo"]
    if algorithm.upper() in _MODELOPT_FP4:
        return _four_bits(layer, *_MODELOPT_FP4[algorithm.upper()])
    if algorithm.upper() not in _MODELOPT:
        known = ", ".join([*_MODELOPT, *_MODELOPT_FP4])
        raise NotImplementedError(f"the quant_algo {algorithm!r}, where {known} are read")
    return _scheme(layer, *_MODELOPT[algorithm.upper()])


def _scaling_of(args: Config) -> Any:
    if unknown := sorted(args.keys() - _ARGS):
        raise NotImplementedError(f"the field {unknown[0]!r}")
    kind, bits, size = str(args.get("type", "int")).lower(), args.get("num_bits", 8), args.get("group_size")
    if kind != "float" or bits not in (4, 8) or not args.get("symmetric", True):
        raise NotImplementedError(f"{bits}-bit {kind} values, or a zero point")
    strategy = (
        args.get("strategy") or ("tensor" if size is None else "group" if size > 0 else "channel")
    ).lower()
    scale_dtype = str(args.get("scale_dtype")).removeprefix("torch.")
    if (strategy, size, scale_dtype) == ("group", 32, "uint8"):
        return "mx"
    if (strategy, size, bits) == ("tensor_group", 16, 4) and scale_dtype in ("None", "float8_e4m3fn"):
        return "nvfp4"
    if args.get("dynamic") and scale_dtype not in ("None", "float32"):
        raise NotImplementedError(f"dynamic scales in {scale_dtype}")
    if strategy == "block":
        block = args["block_structure"]
        return tuple(map(int, block.split("x"))) if isinstance(block, str) else block
    if strategy != "group" and strategy not in _STRATEGIES:
        raise NotImplementedError(f"the strategy {strategy!r}")
    return _STRATEGIES.get(strategy) or (1, size)


def _group_for(config: Config, layer: Stored) -> Config:
    """As compressed-tensors matches them: a name, then a pattern in alphabetical order, then a class."""

    def matching(targets: Collection[str]) -> list[str]:
        patterns = (each for each in sorted(targets) if each.startswith("re:"))
        return [
            *(name for name in layer.names if name in targets),
            *(each for each in patterns if any(re.match(each[3:], name) for name in layer.names)),
            *(kind for kind in ("FalconLinear", "Linear", "Module") if kind in targets),
        ]

    groups: dict[str, Config] = {}
    for name, group in config["config_groups"].items():
        if isinstance(group, list):  # its name is that of a preset
            if name.upper() not in _PRESETS:
                raise NotImplementedError(f"the preset {name!r}")
            group = {"targets": group, **_PRESETS[name.upper()]}
        groups |= dict.fromkeys(group["targets"], group)
    if matching(config.get("ignore") or ()) or not (targets := matching(groups)):
        raise NotImplementedError(f"no group for {layer.names[0]}, whose weight is FP8")
    return groups[targets[0]]


def _compressed_tensors(config: Config, layer: Stored) -> Scheme:
    is_sparse = (config.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if is_sparse or config.get("transform_config") or config.get("moe_sparsity_config"):
        raise NotImplementedError("transforms, or sparse storage")
    group = _group_for(config, layer)
    if group.get("output_activations"):
        raise NotImplementedError("output_activations")
    weights, x = _scaling_of(group["weights"]), group.get("input_activations")
    if weights == "mx" and (group["weights"].get("observer_kwargs") or {}).get(SCALING_NOTE) == "mx-up":
        weights = "mx-up"
    if group["weights"].get("num_bits") == 4:
        return _four_bits(layer, weights, bool(x))
    if x and x.get("num_bits", 8) != 8:
        raise NotImplementedError(f"{x['num_bits']}-bit activations beside 8-bit weights")
    if not x:
        return _scheme(layer, weights, None, False)
    scaling, is_static = _scaling_of(x), not x.get("dynamic")
    if is_static and scaling != "tensor":
        raise NotImplementedError(f"static activation scales by {x['strategy']}")
    if scaling == "mx" and not layer.is_ours:
        scaling = "mx-compressed"
    return _scheme(layer, weights, (x.get("observer_kwargs") or {}).get(SCALING_NOTE, scaling), is_static)


_READERS: dict[str, Callable[[Config, Stored], Scheme]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "fbgemm_fp8": _fbgemm,
    "mxfp4": _mxfp4,
}


class Layout:
    """`method` is None for a checkpoint that is not quantized."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        places = checkpoint.config, checkpoint.config.get("text_config") or {}
        self._config: Any = next(filter(None, (each.get("quantization_config") for each in places)), {})
        self.path = checkpoint.config_path
        has_small_floats = any(
            each.dtype.startswith(("F8", "F4", "U8")) for each in checkpoint.entries.values()
        )
        if not self._config and has_small_floats and (path := checkpoint.file(_MODELOPT_FILE)):
            self.path, self._config = path, read_json(path) | {"quant_method": "modelopt"}
        self.method = self._config.get("quant_method") if isinstance(self._config, dict) else None
        if self._config and str(self.method) not in _READERS:
            raise ValueError(
                f"{self.path} has the quant_method {self.method!r}, where {', '.join(_READERS)} are read"
            )

    def scheme(self, layer: Stored) -> Scheme:
        try:
            return _READERS[str(self.method)](self._config, layer)
        except NotImplementedError as what:
            raise ValueError(f"the quantization config in {self.path} has {what}: that is not read") from None
        except (LookupError, TypeError, AttributeError, ValueError, re.error) as error:
            raise ValueError(f"the quantization config in {self.path} is damaged: {error!r}") from error
