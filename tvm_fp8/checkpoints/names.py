"""What a model's layers are called in its files, where transformers may rename, split or join tensors."""

from collections.abc import Collection, Mapping

from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion


def is_plain_linear(layer: nn.Module) -> bool:
    """A subclass may compute something else. Falcon's only adds its bias in a second step."""
    return type(layer) is nn.Linear or type(layer).__name__ == "FalconLinear"


class FileNames:
    """`ranks` is by the keys in the files. `keys` is by module, where the files hold its weight as it is."""

    def __init__(self, model: nn.Module, ranks: Mapping[str, int], keys: Mapping[str, str]) -> None:
        self._modules, self._ranks, self._keys = (
            dict(model.named_modules(remove_duplicate=False)),
            ranks,
            keys,
        )
        self.of_layers = {
            name: key for name, key in keys.items() if isinstance(self._modules[name], nn.Linear)
        }

    @staticmethod
    def on_loading(model: nn.Module, stand_ins: Mapping[str, Tensor]) -> "FileNames":
        """The model was built around these tensors, and a weight's address tells which it is."""
        by_address = {tensor.data_ptr(): key for key, tensor in stand_ins.items()}
        keys = {
            name.removesuffix(".weight"): by_address[weight.data_ptr()]
            for name, weight in model.named_parameters(remove_duplicate=False)
            if name.endswith(".weight") and weight.data_ptr() in by_address
        }
        return FileNames(model, {key: each.ndim for key, each in stand_ins.items()}, keys)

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
        return FileNames(model, {key: each.ndim for key, each in saved.items()}, keys)

    def both(self, layer: str) -> list[str]:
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
            if name not in others
        }
        taken = {self._keys.get(name) for name in others}
        tensors = in_model | {key: rank for key, rank in self._ranks.items() if key not in taken}
        matrices = (
            key.rpartition(".")[0]
            for key, rank in tensors.items()
            if (rank == 2 and key.endswith(".weight")) or (rank == 3 and "expert" in key)
        )
        return list(dict.fromkeys(matrices))
