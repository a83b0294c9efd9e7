"""What a module with a quantized weight holds, and how that is moved, saved and loaded."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..quantization.scheme import Scheme
from ..quantization.weights import Prequantized
from ..runtime.quantized import QuantizedTensor
from . import calls

_STATE_VERSION = 1
STORED = "weight_data", "weight_scale", "input_scale"


def typed(weight: QuantizedTensor) -> list[Tensor]:
    """Its codes and scales. Autograd could not keep a tensor that was made in inference mode."""
    pairs = (weight.data, weight._encoding.data_dtype), (weight.scale, weight._encoding.scale_dtype)
    with torch.inference_mode(False):
        return [(x.clone() if x.is_inference() else x).view(getattr(torch, name)) for x, name in pairs]


class Held(Module):
    """Its codes and scales are buffers, so that optimizers and `model.dtype` pass them by."""

    weight_data: Tensor
    weight_scale: Tensor
    _is_a_shard = False  # of a layer that tensor parallelism has split

    def hold(self, stored: Prequantized, dtype: torch.dtype) -> None:
        """`dtype` is that of the weight that it stands for."""
        self._scheme, self._scheme_text, self._dtype = stored.scheme, stored.scheme.to_json(), dtype
        data, scale = typed(stored.weight)
        with torch.inference_mode(False):
            grid = None if stored.input_scale is None else torch.tensor([[stored.input_scale]], device="cpu")
            tensors = data, scale, grid if grid is None else grid.to(data.device, torch.float32)
        for name, tensor in zip(STORED, tensors, strict=True):
            self.register_buffer(name, tensor)

    def stored(self) -> list[Any]:
        return [getattr(self, name) for name in STORED]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`half`, `type` and their kin move the codes and scales, and must not convert them."""
        stored = self.stored()
        self._dtype = fn(self.weight_data.new_empty(0, dtype=self._dtype)).dtype

        def keeping_bits(tensor: Tensor) -> Tensor:
            if not any(tensor is each for each in stored):
                return fn(tensor)
            bits = tensor.view(torch.uint8)
            probe = fn(bits.new_empty(0))
            return (fn(bits) if probe.dtype == torch.uint8 else bits.to(probe.device)).view(tensor.dtype)

        return super()._apply(keeping_bits, recurse)

    def get_extra_state(self) -> Tensor:
        """A tensor, so that safetensors can hold it."""
        text = json.dumps({"version": _STATE_VERSION, "scheme": self._scheme_text})
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """It has been checked by now, and holds nothing to set."""

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if (state := state_dict.get(f"{prefix}_extra_state")) is not None:
            scheme = scheme_of_state(prefix[:-1], state)
            if _apart_from_rounding(scheme) != _apart_from_rounding(self._scheme):
                raise ValueError(f"{prefix[:-1]} was saved as {scheme}, but this model has {self._scheme}")
        data: Any = state_dict.get(f"{prefix}weight_data", self.weight_data)
        if data.dtype != self.weight_data.dtype:
            raise ValueError(f"{prefix}weight_data is {data.dtype}, not {self.weight_data.dtype}")
        super()._load_from_state_dict(state_dict, prefix, *args)


def scheme_of_state(name: str, state: Tensor) -> Scheme:
    stored = json.loads(bytes(state.tolist()))
    if stored["version"] != _STATE_VERSION:
        raise ValueError(f"{name} has the format version {stored['version']}: upgrade tvm-fp8")
    return calls.scheme_in(stored["scheme"])


def _apart_from_rounding(scheme: Scheme) -> tuple:
    """No stored tensor depends on how the scales of activations are rounded."""
    x = scheme.activations
    return dataclasses.replace(scheme, activations=None), x and (x.format, x.block, x.scale_format)


def let_offload(layer: Held) -> None:
    """accelerate offloads only parameters. These wait on the meta device for transformers to fill them."""
    for name in STORED[:2]:
        layer.register_parameter(name, Parameter(layer._buffers.pop(name).to("meta"), requires_grad=False))
