"""What each producer's quantization config says of a layer, and ours in compressed-tensors' terms."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..numerics.formats import E4M3, Format
from ..numerics.scaling import Encoding, Scaling, check_scaling
from ..quantization.scheme import Scheme
from .hub import Checkpoint, read_json

Config = Mapping[str, Any]

_MODELOPT_FILE = "hf_quant_config.json"
# The scaling of the weights and of the activations, and whether the latter's scales are static.
_MODELOPT: dict[str, tuple[Scaling, Scaling | None, bool]] = {
    "FP8": ("tensor", "tensor", True),
    "FP8_PER_CHANNEL_PER_TOKEN": ("row", "row", False),
    "FP8_PB_WO": ((128, 128), None, False),
    "MXFP8": ("mx", "mx", False),
}
_STRATEGIES: dict[str, Scaling] = {"tensor": "tensor", "channel": "row", "token": "row"}


class Stored(NamedTuple):
    """A layer, as far as its tensors tell."""

    names: Sequence[str]  # in the model and in the files, which transformers may have renamed
    format: Format
    has_one_scale: bool


def _scheme(layer: Stored, weights: Any, activations: Any, is_static: bool, limit: Any = None) -> Scheme:
    x = None if activations is None else Encoding(layer.format, check_scaling(activations))
    return Scheme(Encoding(layer.format, check_scaling(weights)), x, is_static, limit)


def _fp8(config: Config, layer: Stored) -> Scheme:
    """transformers takes a missing block size for 128 x 128, and vLLM for a scale on the whole tensor."""
    block = config.get("weight_block_size", None if layer.has_one_scale else (128, 128))
    kind = config.get("activation_scheme", "dynamic").lower()
    if kind not in ("dynamic", "static"):
        raise NotImplementedError(f"the activation_scheme {kind!r}")
    dynamic = (1, block[1]) if block else "row"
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
    if algorithm.upper() not in _MODELOPT:
        raise NotImplementedError(f"the quant_algo {algorithm!r}, where {', '.join(_MODELOPT)} are read")
    return _scheme(layer, *_MODELOPT[algorithm.upper()])


def _scaling_of(args: Config) -> Any:
    if (args.get("type"), args.get("num_bits", 8), args.get("symmetric", True)) != ("float", 8, True):
        raise NotImplementedError(f"{args.get('num_bits')}-bit {args.get('type')} values, or a zero point")
    strategy = args.get("strategy") or ("group" if args.get("group_size") else "tensor")
    if strategy == "group":
        is_mx = args["group_size"] == 32 and "uint8" in str(args.get("scale_dtype"))
        return "mx" if is_mx else (1, args["group_size"])
    if strategy != "block" and strategy not in _STRATEGIES:
        raise NotImplementedError(f"the strategy {strategy!r}")
    return _STRATEGIES.get(strategy) or args["block_structure"]


def _compressed_tensors(config: Config, layer: Stored) -> Scheme:
    if (
        config.get("transform_config")
        or (config.get("sparsity_config") or {}).get("format", "dense") != "dense"
    ):
        raise NotImplementedError("transforms, or sparse storage")

    def rank(target: str) -> int:
        """A name counts before a pattern, and that before a class."""
        is_pattern = target.startswith("re:") and any(re.match(target[3:], each) for each in layer.names)
        return 3 if target in layer.names else 2 if is_pattern else int(target == "Linear")

    groups = config["config_groups"].values()
    group = max(groups, key=lambda each: max(map(rank, each["targets"])))
    if not any(map(rank, group["targets"])):
        raise NotImplementedError(f"no group for {layer.names[0]}, whose weight is FP8")
    x = group.get("input_activations")
    is_static = bool(x) and not x.get("dynamic")
    if is_static and _scaling_of(x) != "tensor":
        raise NotImplementedError(f"static activation scales by {x['strategy']}")
    return _scheme(layer, _scaling_of(group["weights"]), _scaling_of(x) if x else None, is_static)


_READERS: dict[str, Callable[[Config, Stored], Scheme]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "fbgemm_fp8": _fbgemm,
}


class Layout:
    """`method` is None for a checkpoint that is not quantized."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path, self._config = checkpoint.config_path, checkpoint.config.get("quantization_config") or {}
        has_small_floats = any(each.dtype.startswith(("F8", "U8")) for each in checkpoint.entries.values())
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


def _args_of(encoding: Encoding, is_weight: bool, is_dynamic: bool) -> dict[str, Any]:
    args: dict[str, Any] = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": is_dynamic}
    rows, columns = encoding.block
    if columns is None:
        return args | {"strategy": "tensor" if rows is None else "channel" if is_weight else "token"}
    if rows == 1:
        mx = dict.fromkeys(("scale_dtype", "zp_dtype"), "torch.uint8") if encoding.scale_format else {}
        return args | {"strategy": "group", "group_size": columns} | mx
    if not is_weight:
        raise ValueError("compressed-tensors has no scales that several tokens share: use a block of one row")
    return args | {"strategy": "block", "block_structure": [rows, columns]}


def compressed_tensors_config(scheme: Scheme, ignored: Sequence[str]) -> dict[str, Any]:
    if scheme.weights.format != E4M3:
        raise ValueError(f"compressed-tensors holds e4m3, not {scheme.weights.format.name}")
    x, storage = scheme.activations, "float-quantized" if scheme.activations else "naive-quantized"
    storage = "mxfp8-quantized" if scheme.weights.scale_format else storage
    group = {
        "targets": ["Linear"],
        "weights": _args_of(scheme.weights, is_weight=True, is_dynamic=False),
        "input_activations": x and _args_of(x, is_weight=False, is_dynamic=not scheme.is_static),
        "format": storage,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": list(ignored),
    }
