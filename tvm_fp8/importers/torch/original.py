"""The torch module that is imported, as torch runs it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import fx
from tvm import ir

from ...runtime.tensors import wrap
from ...torch.outputs import named_outputs
from ..imported import Probe
from .experts import use_for_experts
from .rotary_scaling import make_traceable
from .streamed import float32_views
from .walk import describe_module, modules_of


@dataclass(frozen=True)
class Source:
    """A torch module, and how to call it."""

    module: torch.nn.Module
    examples: Mapping[str, torch.Tensor]
    options: Mapping[str, Any] = field(default_factory=dict)  # further keyword arguments
    defaults: Mapping[str, int] = field(default_factory=dict)
    max_length: int | None = None
    tokenizer: Any = None
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # names for an input's leading sizes
    ignored: tuple[str, ...] = ()
    # By a tensor's id: maps it from its file anew, so that the pages leave memory with the result.
    remappers: Mapping[int, Callable[[], torch.Tensor]] = field(default_factory=dict)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """The values of one of the module's parameters or buffers."""
        return self.remappers.get(id(tensor), tensor.detach)()


class MainOutput(torch.nn.Module):
    """The module in float32 on the CPU, in evaluation mode, with its inputs by position.

    It holds no large weight, and reads each from the source. Quantized layers become plain ones, with the
    values that they hold.
    """

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.hollow, self.inner = float32_views(source.module, source.read)
        for each in (self.hollow, self.inner):
            if hasattr(each, "set_attn_implementation"):
                each.set_attn_implementation("eager")
        use_for_experts(self.hollow, self.inner)
        make_traceable(self.hollow, source.max_length)
        self.names, self.options = list(source.examples), dict(source.options)

    def outputs_of(self, module: torch.nn.Module, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        """The module gets copies, since it may write to its inputs."""
        copies = {name: each.clone() for name, each in zip(self.names, inputs, strict=True)}
        return named_outputs(module(**copies, **self.options))

    def outputs(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        with torch.compiler.set_stance("force_eager"):  # torch.cond would compile, and trip over the weights
            return self.outputs_of(self.inner, *inputs)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return next(iter(self.outputs(*inputs).values()))


def example_inputs(source: Source) -> tuple[torch.Tensor, ...]:
    return tuple(
        each.detach().to("cpu", torch.float32 if each.is_floating_point() else None).contiguous().clone()
        for each in source.examples.values()
    )


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return wrap(tensor.detach().clone(memory_format=torch.contiguous_format), "a tensor").numpy()


@dataclass(frozen=True)
class TorchOriginal:
    module: MainOutput
    inputs: Sequence[torch.Tensor]
    values: Mapping[fx.Node, Any]  # what each node became in Relax

    def examples(self) -> dict[str, np.ndarray]:
        return dict(zip(self.module.names, map(as_array, self.inputs), strict=True))

    @torch.no_grad()
    def outputs(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = self.module.outputs(*(torch.tensor(inputs[name]) for name in self.module.names))
        return {name: as_array(each) for name, each in outputs.items()}

    def probes(self, inputs: Mapping[str, np.ndarray]) -> Iterator[Probe]:
        results: list[tuple[torch.nn.Module, np.ndarray]] = []

        def record(module: torch.nn.Module, _: Any, output: Any) -> None:
            tensors = (each for each in torch.utils._pytree.tree_leaves(output) if torch.is_tensor(each))
            if (first := next(tensors, None)) is not None:
                results.append((module, as_array(first)))

        paths = {module: path for path, module in self.module.inner.named_modules()}
        hooks = [module.register_forward_hook(record) for module in paths]
        try:
            self.outputs(inputs)
        finally:
            for hook in hooks:
                hook.remove()
        leaving = self._leaving()
        for module, value in results:
            layer = describe_module(paths[module], type(module).__name__)
            yield Probe(layer, leaving.get((paths[module], value.dtype.name, value.ndim), []), value)

    def _leaving(self) -> dict[tuple[str, str, int], list[str]]:
        """The variables that are made within a module and read outside it, by its path, dtype and rank."""
        leaving: dict[tuple[str, str, int], list[str]] = {}
        for node, value in self.values.items():
            readers = [set() if user.op == "output" else set(modules_of(user)) for user in node.users]
            for module in modules_of(node) if isinstance(value, ir.Var) else ():
                if not all(module in each for each in readers):
                    key = module[0], str(value.ty.dtype), value.ty.ndim
                    leaving.setdefault(key, []).append(str(value.name))
        return leaving
