"""What a module with a quantized weight holds, and how that is moved, saved and loaded."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..numerics.scaling import Encoding
from ..quantization.scheme import Scheme
from ..quantization.weights import Prequantized
from ..runtime.quantized import QuantizedTensor
from . import calls

_STATE_VERSION = 1
STORED = "weight_data", "weight_scale", "input_scale", "weight_tensor_scale"


def typed(weight: QuantizedTensor) -> dict[str, Tensor]:
    """Its codes and scales, by their names in a layer.

    Autograd could not keep a tensor that was made in inference mode.
    """
    names, dtypes = (
        (*STORED[:2], STORED[3]),
        (weight._encoding.data_dtype, weight._encoding.scale_dtype, "float32"),
    )
    with torch.inference_mode(False):
        return {
            name: (x.clone() if x.is_inference() else x).view(getattr(torch, dtype))
            for name, x, dtype in zip(names, weight._parts, dtypes, strict=False)
        }


class Held(Module):
    """Its codes and scales are buffers, so that optimizers and `model.dtype` pass them by."""

    weight_data: Tensor
    weight_scale: Tensor
    weight_tensor_scale: Tensor | None
    _is_a_shard = False  # of a layer that tensor parallelism has split

    def hold(self, stored: Prequantized, dtype: torch.dtype) -> None:
        """`dtype` is that of the weight that it stands for."""
        self._scheme, self._scheme_text, self._dtype = stored.scheme, stored.scheme.to_json(), dtype
        self._encoding, tensors = stored.weight._encoding, typed(stored.weight)
        if stored.input_scale is not None:
            with torch.inference_mode(False):
                grid = torch.tensor([[stored.input_scale]], device="cpu")
                tensors["input_scale"] = grid.to(stored.weight.data.device, torch.float32)
        for name in STORED:
            self.register_buffer(name, tensors.get(name))

    @property
    def _shape(self) -> torch.Size:
        """The shape of the weight's values."""
        return torch.Size(self._encoding.value_shape(*self.weight_data.shape))

    def quantized(self) -> QuantizedTensor:
        return QuantizedTensor._unchecked(
            self._encoding, self.weight_data, self.weight_scale, self.weight_tensor_scale
        )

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
        """The scheme and its version as a tensor, so that safetensors can hold it."""
        text = json.dumps({"version": _STATE_VERSION, "scheme": self._scheme_text})
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """`_load_from_state_dict` has checked the state, which holds nothing to set."""

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if (state := state_dict.get(f"{prefix}_extra_state")) is not None:
            scheme = scheme_of_state(prefix[:-1], state)
            if self._encoding.packed and not scheme.weights.packed and f"{prefix}weight_data" in state_dict:
                scheme = dataclasses.replace(
                    scheme, weights=_pack(state_dict, f"{prefix}weight_data", scheme.weights)
                )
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


def _pack(state: dict[str, Tensor], key: str, encoding: Encoding) -> Encoding:
    """Earlier releases gave each four-bit code a byte."""
    if encoding.format.bits != 4 or (encoding.block[1] or 0) % 2 or state[key].shape[-1] % 2:
        return encoding
    state[key] = state[key][..., 0::2] | state[key][..., 1::2] << 4
    return dataclasses.replace(encoding, packed=True)


def _apart_from_rounding(scheme: Scheme) -> tuple:
    """No stored tensor depends on how the scales of activations are rounded."""
    x = scheme.activations
    return dataclasses.replace(scheme, activations=None), x and (x.format, x.block, x.scale_format)


def let_offload(layer: Held) -> None:
    """accelerate offloads only parameters. These wait on the meta device for transformers to fill them."""
    for name in typed(layer.quantized()):
        layer.register_parameter(name, Parameter(layer._buffers.pop(name).to("meta"), requires_grad=False))
