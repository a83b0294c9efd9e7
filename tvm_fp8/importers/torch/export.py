"""From a torch module to Relax."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import tvm
from torch.export import Dim, ExportedProgram
from tvm import ir, relax
from tvm.relax.expr_functor import PyExprMutator, mutator
from tvm.relax.frontend.torch import from_exported_program

from ...quantization.weights import Prequantized
from ...relax import graph
from ...relax.matmuls import Naming
from ...runtime.quantized import QuantizedTensor
from ...runtime.tensors import wrap
from ...torch.layer import Linear
from ...torch.modules import heads_of, linear_layers, replace
from ...torch.outputs import main_output
from ..imported import Imported
from ..signature import Input, Signature
from .converters import CONVERTERS

_KEEPS_VALUES = ("view.default", "clone.default", "_to_copy.default", "alias.default", "unsqueeze.default")


@dataclass(frozen=True)
class Source:
    """A torch module, and how to call it."""

    module: torch.nn.Module
    examples: Mapping[str, torch.Tensor]
    options: Mapping[str, Any] = field(default_factory=dict)  # further keyword arguments
    defaults: Mapping[str, int] = field(default_factory=dict)
    max_length: int | None = None
    tokenizer: Any = None


def _dequantized(layer: Linear) -> torch.nn.Linear:
    plain = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
    weight = layer.weight.T if layer._is_transposed else layer.weight
    plain.weight, plain.bias = torch.nn.Parameter(weight), layer.bias
    return plain


def _prequantized(layer: Linear) -> Prequantized:
    data, scale = (wrap(each, "weight").numpy() for each in (layer.weight_data, layer.weight_scale))
    weight = QuantizedTensor._unchecked(layer._scheme.weights, data, scale)
    return Prequantized(
        layer._scheme, weight, None if layer.input_scale is None else float(layer.input_scale)
    )


class MainOutput(torch.nn.Module):
    """A float32 copy of the module on the CPU, in evaluation mode, that gives only its first output.

    Layers that are quantized already become plain ones, with the values that they hold.
    """

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.inner = copy.deepcopy(source.module).to("cpu", torch.float32).eval()
        ours = [layer for layer in linear_layers(self.inner).values() if isinstance(layer, Linear)]
        replace(self.inner, {layer: _dequantized(layer) for layer in ours})
        if hasattr(self.inner, "set_attn_implementation"):
            self.inner.set_attn_implementation("eager")
        self.names, self.options = list(source.examples), dict(source.options)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return main_output(self.inner(**dict(zip(self.names, inputs, strict=True)), **self.options))


def _free_axes(example: torch.Tensor) -> list[int]:
    """The batch, and the length of token ids or of a sequence of vectors."""
    has_length = example.ndim == (3 if example.is_floating_point() else 2)
    return [0, 1] if has_length else [0][: example.ndim]


def example_inputs(source: Source) -> tuple[torch.Tensor, ...]:
    examples = []
    for example in source.examples.values():
        example = example.detach().to("cpu", torch.float32 if example.is_floating_point() else None)
        # torch.export takes a size of 1 for a constant.
        examples.append(torch.cat([example] * 2) if example.shape[:1] == (1,) else example.clone())
    return tuple(examples)


def _export(module: MainOutput, examples: tuple[torch.Tensor, ...]) -> ExportedProgram:
    free = tuple(dict.fromkeys(_free_axes(example), Dim.AUTO) for example in examples)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return torch.export.export(
                module, examples, dynamic_shapes=(free,), strict=False
            ).run_decompositions()
        except Exception as error:
            raise ValueError(f"torch.export cannot trace the model: {str(error).splitlines()[0]}") from error


def _embedding_rows(exported: ExportedProgram) -> dict[str, int]:
    """For each input that indexes an embedding table, the rows of that table."""
    rows: dict[str, int] = {}
    for node in exported.graph.find_nodes(op="call_function", target=torch.ops.aten.embedding.default):
        table, indices = node.args[:2]
        while indices.op == "call_function" and indices.target.__name__ in _KEEPS_VALUES:
            indices = indices.args[0]
        size = int(table.meta["val"].shape[0])
        rows[indices.name] = min(size, rows.get(indices.name, size))
    return rows


def _signature(
    source: Source, exported: ExportedProgram, params: list[ir.Var]
) -> tuple[tuple[Input, ...], dict[str, tuple[int, int | None]]]:
    ranges = {str(symbol): limits for symbol, limits in exported.range_constraints.items()}
    rows, inputs = _embedding_rows(exported), []
    names: dict[str, str] = {}
    bounds: dict[str, tuple[int, int | None]] = {}
    for name, param in zip(source.examples, params, strict=True):
        shape: list[int | str] = []
        for axis, size in enumerate(graph.shape_of(param) or ()):
            if isinstance(size, int):
                shape.append(size)
                continue
            label = ("batch", "length")[axis]
            # The inputs of a text model all have one shape, though torch may not have proved it.
            is_taken = label in names.values() and not source.defaults
            shape.append(label := names.setdefault(str(size), f"{label} of {name}" if is_taken else label))
            limits = ranges.get(str(size))
            least = int(limits.lower) if limits is not None and limits.lower > 2 else 1
            most = [int(limits.upper)] if limits is not None and limits.upper.is_Integer else []
            most += [source.max_length] if axis == 1 and source.max_length else []
            bounds.setdefault(label, (least, min(most, default=None)))
        inputs.append(
            Input(
                name,
                graph.dtype_of(param),
                tuple(shape),
                rows.get(str(param.name)),
                source.defaults.get(name),
            )
        )
    return tuple(inputs), bounds


@mutator
class _ReplaceParameters(PyExprMutator):
    """Widens at each use, so that an embedding widens only the rows that it takes."""

    def __init__(self, stored: Mapping[ir.Var, ir.Var]) -> None:
        super().__init__()
        self.stored = stored

    def visit_var_(self, var: ir.Var) -> ir.Expr:
        if var not in self.stored:
            return super().visit_var_(var)
        is_narrow = graph.dtype_of(self.stored[var]) != graph.dtype_of(var)
        return (
            self.builder_.emit(relax.op.astype(self.stored[var], "float32"))
            if is_narrow
            else self.stored[var]
        )


def _with_original_weights(
    func: relax.Function, source: Source, exported: ExportedProgram
) -> tuple[relax.Function, dict[str, str]]:
    """Gives tied weights one parameter, and 16-bit matrices their own dtype back. Also names their layers."""
    paths = {
        name: path.removeprefix("inner.")
        for name, path in exported.graph_signature.inputs_to_parameters.items()
    }
    originals = {path.removeprefix("inner."): each for path, each in exported.state_dict.items()}
    originals |= source.module.named_parameters(remove_duplicate=False)
    modules = reversed(linear_layers(source.module).items())
    owners = {id(layer.weight): name for name, layer in modules if not isinstance(layer, Linear)}
    inputs, used = list(func.params)[: len(source.examples)], set(relax.analysis.free_vars(func.body))
    by_identity: dict[int, ir.Var] = {}
    stored, values, layers = {}, {}, {}
    for param in list(func.params)[len(inputs) :]:
        weight = originals[paths[str(param.name)]]
        if param in used and id(weight) not in by_identity:
            keeps_dtype = weight.ndim == 2 and weight.itemsize == 2
            array = wrap(
                weight if keeps_dtype or not weight.is_floating_point() else weight.float(), "weight"
            ).numpy()
            name = str(param.name).replace("p_inner_", "w_", 1)
            by_identity[id(weight)] = relax.Var(name, relax.TensorType(array.shape, array.dtype.name))
            values[by_identity[id(weight)]] = tvm.runtime.tensor(array)
            layers[name] = owners.get(id(weight), paths[str(param.name)].removesuffix(".weight"))
        if param in used:
            stored[param] = by_identity[id(weight)]
    body = _ReplaceParameters(stored).visit_expr(func.body)
    attrs = {"global_symbol": "main", "params": list(values.values())}
    return relax.Function([*inputs, *values], body, is_pure=func.is_pure).with_attr(attrs), layers


def import_torch(source: Source, module: MainOutput) -> Imported:
    exported = _export(module, example_inputs(source))
    try:
        mod = from_exported_program(
            exported,
            keep_params_as_input=True,
            unwrap_unit_return_tuple=True,
            custom_convert_map=CONVERTERS,
            run_ep_decomposition=False,
        )
    except (AssertionError, ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise NotImplementedError(f"TVM cannot import the model: {error}") from error
    mod["main"], names = _with_original_weights(
        relax.analysis.remove_all_unused(mod["main"]), source, exported
    )
    layers = linear_layers(source.module)
    given = {name: _prequantized(layer) for name, layer in layers.items() if isinstance(layer, Linear)}
    naming = Naming(names, heads=heads_of(source.module), given=given or None)
    inputs, bounds = _signature(source, exported, list(mod["main"].params)[: len(source.examples)])
    tokenizer = getattr(source.tokenizer, "backend_tokenizer", None)
    return Imported(mod, Signature(inputs, bounds), naming, None if tokenizer is None else tokenizer.to_str())
