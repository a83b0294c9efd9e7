"""`FP8Config`, and the quantizer through which transformers loads and saves a model with our layers."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..quantization.plan import make_plan
from ..quantization.recipe import Recipe, check_recipe, scheme_of
from ..quantization.scheme import Scheme
from ..quantization.stacks import quantize_stack
from ..quantization.weights import Prequantized, quantize_weight
from ..runtime.quantized import QuantizedTensor
from .experts import install, stacks_of
from .held import STORED, let_offload, typed
from .layer import become_quantized
from .modules import layer_specs, layers_to_quantize, prepare_parents
from .saving import state_and_config
from .shards import shard_of
from .stack import Stack

_METHOD = "tvm_fp8"


@register_quantization_config(_METHOD)
class FP8Config(QuantizationConfigMixin):
    """As `quantization_config` of `from_pretrained`, it quantizes each layer as its weight is read."""

    def __init__(self, recipe: Recipe | str | None = None) -> None:
        self.quant_method, self.recipe = _METHOD, check_recipe(recipe)
        if self.recipe.static:
            raise ValueError("static scales need calibration data: load the model, and then call quantize_")

    def scheme_of(self, name: str, k: int) -> Scheme:
        return scheme_of(self.recipe, k)

    def to_dict(self) -> dict[str, Any]:
        """This is for people to read. A saved model has compressed-tensors' config in its place."""
        return {"quant_method": _METHOD, "recipe": str(self.recipe)}


class StoredLayers(FP8Config):
    """The config of `load_checkpoint`. It holds the quantized layers by their names in the model."""

    def __init__(self, layers: Mapping[str, Prequantized]) -> None:
        super().__init__()
        self.layers = layers

    def scheme_of(self, name: str, k: int) -> Scheme:
        return self.layers[name].scheme

    def __deepcopy__(self, memo: Any) -> "StoredLayers":
        return self  # transformers copies its config, and this holds the weights


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):
    quantization_config: FP8Config
    is_compileable = is_trainable = True

    def __init__(self, quantization_config: FP8Config, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._chosen: dict[str, str] = {}  # the names of the layers, by those of their weights
        self._device_map: dict[str, Any] = {}
        self._stacks: dict[str, tuple[Module, str]] = {}
        self._error: ValueError | None = None

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        if isinstance(config := self.quantization_config, StoredLayers):
            self._choose(model, config.layers)
            return
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        specs = [dataclasses.replace(x, is_shared=f"{x.name}.weight" in tied) for x in layer_specs(model)]
        if shared := [spec.name for spec in layers_to_quantize(config.recipe, specs) if spec.is_shared]:
            raise ValueError(f"{shared[0]} is tied to another weight: exclude it, or load and use quantize_")
        self._choose(model, [plan.spec.name for plan in make_plan(config.recipe, specs) if plan.scheme])

    def _choose(self, model: PreTrainedModel, names: Iterable[str]) -> None:
        self._stacks = stacks_of(model)
        self._chosen = {name if name in self._stacks else f"{name}.weight": name for name in names}

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **_: Any) -> bool:
        return param_name in self._chosen

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        weights = self.quantization_config.scheme_of(self._chosen[param_name], 0).weights
        return 9 / 16 if weights.packed else 1  # with a scale for every 16

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """transformers calls this again once it has turned "auto" into a dict."""
        self._device_map = device_map if isinstance(device_map, dict) else {}

    def _is_offloaded(self, name: str) -> bool:
        """The CPU counts as a place to offload to only beside a GPU."""
        owners = [each for each in self._device_map if f"{name}.".startswith(f"{each}.") or not each]
        place = str(self._device_map[max(owners, key=len)]) if owners else None
        has_gpu = bool(set(map(str, self._device_map.values())) - {"cpu", "disk"})
        return place == "disk" or (place == "cpu" and has_gpu)

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def take(self, model: PreTrainedModel, key: str, values: Tensor) -> dict[str, Tensor]:
        """Gives the tensors that transformers is to place.

        transformers would only log an error, and raise one that names no cause. So ours waits for the end.
        """
        try:
            if self._error is None:
                return self._take(model, self._chosen[key], values)
        except ValueError as error:
            self._error = error
        return {key: values.new_zeros(()).expand(values.shape)}

    def _take(self, model: PreTrainedModel, name: str, values: Tensor) -> dict[str, Tensor]:
        layer = self._stack(name, values) if name in self._stacks else self._layer(model, name, values)
        tensors = {f"{name}.{each}": getattr(layer, each) for each in typed(layer.quantized())}
        if self._is_offloaded(name):
            let_offload(layer)
        return tensors

    def _stack(self, name: str, values: Tensor) -> Stack:
        (module, own), config = self._stacks[name], self.quantization_config
        if isinstance(wide := getattr(module, own), DTensor) or getattr(module, "_is_expert_parallel", False):
            raise ValueError(f"{name} is split over several ranks, which FP8 experts cannot be")
        if values.shape != wide.shape:
            raise ValueError(f"{name} has the shape {tuple(values.shape)}, not {tuple(wide.shape)}")
        if isinstance(config, StoredLayers):
            stored = config.layers[name]
        else:
            scheme = config.scheme_of(name, values.shape[-1])
            stored = Prequantized(scheme, quantize_stack(name, values, scheme.weights)[0])
        if stored.weight.shape != (values.mT if module.is_transposed else values).shape:
            raise ValueError(f"{name} has the shape {stored.weight.shape}, which its module does not take")
        install(module, own, stack := Stack(stored, values.dtype).to(values.device))
        return stack

    def _layer(self, model: PreTrainedModel, name: str, values: Tensor) -> Module:
        layer, config = model.get_submodule(name), self.quantization_config
        wide, is_a_shard = layer.weight, isinstance(layer.weight, DTensor)
        if values.shape != (shape := (wide.to_local() if is_a_shard else wide).shape):
            raise ValueError(f"{name}.weight has the shape {tuple(values.shape)}, not {tuple(shape)}")
        if isinstance(config, StoredLayers):
            stored = shard_of(name, config.layers[name], wide) if is_a_shard else config.layers[name]
        else:
            matrix = values if isinstance(layer, torch.nn.Linear) else values.T
            scheme = config.scheme_of(name, matrix.shape[1])
            stored = Prequantized(scheme, quantize_weight(name, matrix, scheme.weights)[0])
        parts = (each.to(values.device) for each in stored.weight._parts)
        weight = QuantizedTensor._unchecked(stored.scheme.weights, *parts)
        layer = become_quantized(layer, stored._replace(weight=weight))
        layer._dtype, layer._is_a_shard = values.dtype, is_a_shard
        return layer

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        if self._error:
            raise self._error
        # The model's `half` and `float` refuse to run while `is_quantized` is set.
        model.is_quantized, self.quantization_config = False, FP8Config(self.quantization_config.recipe)
        del model.config.quantization_config
        for name, parameter in model.named_parameters():
            if name.rpartition(".")[2] in STORED:
                parameter.requires_grad_(False)
        adopt(model)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[Any, dict[str, str]]:
        """transformers calls this before it writes any file."""
        if getattr(model, "_hf_peft_config_loaded", False):  # it then saves only the adapters
            return None, {}
        state, config = state_and_config(model)
        if config:
            model.config.quantization_config = config
        return state, {}


class _Quantize(ConversionOps):
    def __init__(self, quantizer: Quantizer) -> None:
        self._quantizer = quantizer

    def convert(
        self, input_dict: dict[str, Any], *, model: PreTrainedModel, missing_keys: set[str], **_: Any
    ) -> dict[str, Any]:
        """It may get several tensors, where transformers has split a fused one."""
        converted: dict[str, Any] = {}
        for key, values in input_dict.items():
            if self._quantizer.param_needs_quantization(model, key):
                values = values[0] if isinstance(values, list) else values
                converted |= self._quantizer.take(model, key, values)
                missing_keys.discard(key)
            else:
                converted[key] = values
        return converted


def adopt(model: Module) -> None:
    """Call this after layers are quantized, so that each transformers model within it saves them properly."""
    prepare_parents(model)
    for each in model.modules():
        if isinstance(each, PreTrainedModel) and getattr(each, "hf_quantizer", None) is None:
            each.hf_quantizer = Quantizer(FP8Config())
