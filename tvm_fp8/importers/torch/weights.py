"""The parameters, buffers and constants of an exported module, as weights of a Relax function."""

import functools
import re
from collections.abc import Callable

import torch
import tvm
from torch import fx
from torch.export import ExportedProgram
from tvm import ir, relax
from tvm.runtime import Device

from ...quantization.weights import Prequantized
from ...relax.matmuls import Naming
from ...relax.weights import Weight
from ...runtime.quantized import QuantizedTensor
from ...runtime.tensors import wrap
from ...torch.experts import routers_of, stacks_of
from ...torch.layer import Quantized
from ...torch.modules import heads_of, linear_layers
from ...torch.stack import Stack
from .converters.table import name_of
from .original import Source
from .streamed import Streamed
from .walk import DTYPES

_MOST_IN_THE_GRAPH = 1024  # integers of a buffer, which the graph's own file may hold


def held_tensors(exported: ExportedProgram) -> dict[str, tuple[str, torch.Tensor]]:
    """For each placeholder that is no input: its path in the user's module, and its value."""
    values = {**exported.state_dict, **exported.constants}
    return {
        spec.arg.name: (spec.target.removeprefix("inner."), values[spec.target])
        for spec in exported.graph_signature.input_specs
        if spec.target is not None
    }


def _weight(shape: torch.Size, dtype: torch.dtype, read: Callable[[], torch.Tensor]) -> Weight:
    def part(device: Device) -> torch.Tensor:
        """A GPU quantizes its own weights, if this build of torch can reach it."""
        if device.type != "cuda" or not torch.cuda.is_available():
            return read().to("cpu", dtype)
        values = read().to(f"cuda:{device.index}").to(dtype).contiguous()
        torch.cuda.synchronize(values.device)  # TVM copies on another stream
        return values

    return Weight(tuple(shape), name_of(dtype), [part])


def _prequantized(layer: Quantized | Stack, source: Source) -> Prequantized:
    codes = layer.weight_data
    data = _weight(codes.shape, codes.dtype, functools.partial(source.read, codes))
    scales = (wrap(each, "scale").numpy() for each in layer.quantized()._parts[1:])
    weight = QuantizedTensor._unchecked(layer.quantized()._encoding, data, *scales)
    return Prequantized(
        layer._scheme, weight, None if layer.input_scale is None else float(layer.input_scale)
    )


class Weights:
    """Tied weights get one parameter, and 16-bit matrices are stored as the user's module has them."""

    def __init__(self, source: Source, exported: ExportedProgram, builder: relax.BlockBuilder) -> None:
        self.source, self.module, self.builder = source, source.module, builder
        self.held = held_tensors(exported)
        self.originals = dict(self.module.named_parameters(remove_duplicate=False))
        self.stacks = {name: getattr(*place) for name, place in stacks_of(self.module).items()}
        self.values: dict[ir.Var, Weight] = {}
        self._stored: dict[int, ir.Expr] = {}
        self._paths: dict[str, tuple[str, int]] = {}

    def value(self, node: fx.Node) -> ir.Expr:
        """Widens at each use, so that an embedding widens only the rows that it takes."""
        path, traced = self.held[node.name]
        if name_of(traced.dtype) not in DTYPES:
            raise NotImplementedError(f"it reads {path}, which is {name_of(traced.dtype)}")
        original = self.originals.get(path, traced)
        if id(original) not in self._stored:
            kept = (
                original if (original.ndim == 2 or path in self.stacks) and original.itemsize == 2 else traced
            )
            weight = _weight(
                kept.shape, kept.dtype, traced.read if isinstance(traced, Streamed) else kept.detach
            )
            is_small = traced.numel() <= (1 if traced.is_floating_point() else _MOST_IN_THE_GRAPH)
            if is_small and (path not in self.originals or not traced.ndim):
                self._stored[id(original)] = relax.const(weight.load(tvm.cpu()))
            else:
                name = "w_" + re.sub(r"\W", "_", path, flags=re.ASCII)
                name += f"_{len(self._paths)}" * (name in self._paths)
                var = self._stored[id(original)] = relax.Var(
                    name, relax.TensorType(weight.shape, weight.dtype)
                )
                self.values[var], self._paths[name] = weight, (path, id(original))
        stored, dtype = self._stored[id(original)], name_of(traced.dtype)
        return stored if str(stored.ty.dtype) == dtype else self.builder.emit(relax.op.astype(stored, dtype))

    def naming(self) -> Naming:
        layers = linear_layers(self.module)
        owners = {
            id(each.weight): name
            for name, each in reversed(layers.items())
            if not isinstance(each, Quantized)
        }
        names = {
            name: owners.get(key, path.removesuffix(".weight")) for name, (path, key) in self._paths.items()
        }
        given = {
            name: _prequantized(layer, self.source)
            for name, layer in (layers | self.stacks).items()
            if isinstance(layer, Quantized | Stack)
        }
        routers = routers_of(self.module)
        scoring = [name for name, each in self.module.named_modules() if each in routers]
        return Naming(names, heads_of(self.module), given or None, scoring)
