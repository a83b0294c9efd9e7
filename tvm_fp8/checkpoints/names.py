"""What a model's layers are called in its files, where transformers may rename, split or join tensors."""

from collections.abc import Collection, Mapping

from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from ..quantization.stacks import MATRICES
from .experts import StackKeys, split_stacks


def is_plain_linear(layer: nn.Module) -> bool:
    """A subclass may compute something else. Falcon's only adds its bias in a second step."""
    return type(layer) is nn.Linear or type(layer).__name__ == "FalconLinear"


def _is_a_stack(name: str, tensor: Tensor) -> bool:
    return tensor.ndim == 3 and name.rpartition(".")[2] in MATRICES


def _as_a_whole(key: str, stack: Tensor) -> StackKeys | None:
    """Scales lie beside a tensor that is called a weight."""
    return StackKeys((key,), tuple(stack.shape), False) if key.endswith(".weight") else None


class FileNames:
    """`ranks` is by the keys in the files. `keys` is by module, where the files hold its weight as it is.

    `stacks` is by the name of a stack of experts, with None where its files have no place for scales.
    """

    def __init__(
        self,
        model: nn.Module,
        ranks: Mapping[str, int],
        keys: Mapping[str, str],
        stacks: Mapping[str, StackKeys | None],
    ) -> None:
        self.of_stacks = {name: each for name, each in stacks.items() if each}
        self._modules, self._ranks, self._keys = (
            dict(model.named_modules(remove_duplicate=False)),
            ranks,
            keys,
        )
        self.of_layers = {
            name: key for name, key in keys.items() if isinstance(self._modules[name], nn.Linear)
        }

    @staticmethod
    def on_loading(
        model: nn.Module, stand_ins: Mapping[str, Tensor], joined: Mapping[str, StackKeys]
    ) -> "FileNames":
        """The model was built around these tensors, and a weight's address tells which it is.

        Those in `joined` each stand for several in the files.
        """
        by_address = {tensor.data_ptr(): key for key, tensor in stand_ins.items()}
        keys = {
            name.removesuffix(".weight"): by_address[weight.data_ptr()]
            for name, weight in model.named_parameters(remove_duplicate=False)
            if name.endswith(".weight") and weight.data_ptr() in by_address
        }
        stacks = {
            name: joined.get(key) or _as_a_whole(key, weight)
            for name, weight in model.named_parameters()
            if _is_a_stack(name, weight) and (key := by_address.get(weight.data_ptr()))
        }
        ranks = {key: each.ndim for key, each in stand_ins.items() if key not in joined}
        return FileNames(
            model, ranks | {key: 2 for each in joined.values() for key in each.keys}, keys, stacks
        )

    @staticmethod
    def on_saving(model: nn.Module, state: Mapping[str, Tensor]) -> "FileNames":
        empties = {name: each.new_empty(each.shape, device="meta") for name, each in state.items()}
        saved = revert_weight_conversion(model, dict(empties))
        by_identity = {id(tensor): key for key, tensor in saved.items()}
        keys = {
            name.removesuffix(".weight"): by_identity[id(each)]
            for name, each in empties.items()
            if name.endswith(".weight") and id(each) in by_identity
        }
        stacks: dict[str, StackKeys | None] = {}
        for name, stack in ((name, each) for name, each in empties.items() if _is_a_stack(name, each)):
            if id(stack) in by_identity:
                stacks[name] = _as_a_whole(by_identity[id(stack)], stack)
            else:
                parts = revert_weight_conversion(model, {name: stack}).items()
                found = split_stacks((key, tuple(each.shape)) for key, each in parts).values()
                stacks[name] = next((each for each in found if each.shape == stack.shape), None)
        return FileNames(model, {key: each.ndim for key, each in saved.items()}, keys, stacks)

    def both(self, layer: str) -> list[str]:
        if stack := self.of_stacks.get(layer):
            return list(dict.fromkeys(name for key in stack.keys for name in stack.names(layer, key)))
        return list(dict.fromkeys([layer, self._keys[layer].removesuffix(".weight")]))

    def wide(self, quantized: Collection[str]) -> list[str]:
        """Whatever a reader may take for a linear layer, in the model or in the files, apart from these."""
        others = {name for name, each in self._modules.items() if isinstance(each, nn.Embedding)} | {
            *quantized
        }
        in_model = {
            f"{name}.{own}": each.ndim
            for name, module in self._modules.items()
            for own, each in module.named_parameters(recurse=False)
            if name not in others and f"{name}.{own}" not in others
        }
        taken = {self._keys.get(name) for name in others}
        taken |= {key for name, stack in self.of_stacks.items() if name in others for key in stack.keys}
        tensors = in_model | {key: rank for key, rank in self._ranks.items() if key not in taken}
        matrices = (
            key.rpartition(".")[0]
            for key, rank in tensors.items()
            if (rank == 2 and key.endswith(".weight")) or (rank == 3 and "expert" in key)
        )
        return list(dict.fromkeys(matrices))
