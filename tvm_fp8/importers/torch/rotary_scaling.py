"""Two of transformers' rotary scalings change a module's frequencies as it runs, which no trace can do."""

import copy

import torch
from torch import Tensor
from torch.nn import Module


def switch_of(module: Module) -> int | None:
    """For a rotary embedding with LongRoPE, the longest sequence that has the short frequencies."""
    is_long = getattr(module, "rope_type", None) == "longrope"
    return module.config.rope_parameters["original_max_position_embeddings"] if is_long else None


def _frozen(rotary: Module, length: int) -> Module:
    """A copy that keeps the frequencies of a sequence of this length."""
    frozen = copy.deepcopy(rotary)
    frozen(torch.zeros(1), torch.tensor([[length - 1]]))
    frozen.rope_type = "default"
    return frozen


class _ByLength(Module):
    def __init__(self, rotary: Module, switch: int) -> None:
        super().__init__()
        self.up_to, self.beyond, self.switch = _frozen(rotary, switch), _frozen(rotary, switch + 1), switch

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        is_long = torch.full_like(position_ids, position_ids.shape[-1])[..., None] > self.switch
        pairs = zip(self.beyond(x, position_ids), self.up_to(x, position_ids), strict=True)
        return tuple(torch.where(is_long, *pair) for pair in pairs)


def make_traceable(model: Module, max_length: int | None) -> None:
    """Dynamic scaling changes nothing up to the model's own length, so it is frozen if that is the limit."""
    for path, module in list(model.named_modules()):
        if switch := switch_of(module):
            model.set_submodule(path, _ByLength(module, switch))
        elif getattr(module, "rope_type", None) == "dynamic" and max_length:
            model.set_submodule(path, _frozen(module, 1))
