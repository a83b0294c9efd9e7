"""From an ONNX model to Relax."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx

from ...relax.matmuls import Naming
from ..guards import Guard
from ..imported import Imported
from ..signature import Input, Signature
from .builder import Builder, invalid, unsupported
from .nodes import Scope, Walker, opset_of
from .reference import Reference
from .schemas import Value, dtype_name
from .tensors import Tensor, wrap

_DEFAULTS = {"attention_mask": 1, "token_type_ids": 0}
# A tokenizer gives these whether or not the exporter has kept them.
_FROM_TOKENIZERS = ("token_type_ids",)


def _input(value: onnx.ValueInfoProto) -> Input:
    kind = value.type.tensor_type
    if not kind.HasField("shape"):
        raise unsupported("it is no tensor, or has no shape")
    if (dtype := dtype_name(kind.elem_type)).startswith("float4"):
        raise unsupported(f"no input can be {dtype}")
    shape = tuple(
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else size.dim_param or f"axis {axis} of {value.name}"
        for axis, size in enumerate(kind.shape.dim)
    )
    return Input(value.name, dtype, shape)


def _output(value: Value) -> Tensor:
    if not isinstance(value, Tensor):
        raise unsupported("it is no tensor")
    dtype_name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)))
    return value.widened() if value.dtype.startswith("float4") else value  # TVM would pack its codes


def _unified(specs: Sequence[Input], guards: Sequence[Guard]) -> list[Input]:
    """Exporters often give one size several names, or a name to a size that the weights fix."""
    for name, *sides in guards:
        if name == "==" and all(isinstance(side, int | str) for side in sides):
            order = [size for spec in specs for size in spec.shape if isinstance(size, str)]
            if all(isinstance(side, int) or side in order for side in sides):
                kept, gone = sorted(sides, key=lambda side: order.index(side) if side in order else -1)
                specs = [
                    dataclasses.replace(
                        spec, shape=tuple(kept if size == gone else size for size in spec.shape)
                    )
                    for spec in specs
                ]
    return list(specs)


def import_onnx(model: onnx.ModelProto) -> Imported:
    initializers, opset = {each.name for each in model.graph.initializer}, opset_of(model.opset_import) or 1
    with Builder().in_use() as builder:
        if not model.graph.output:
            raise invalid("it has no output")
        if opset > onnx.defs.onnx_opset_version():
            raise unsupported(f"its opset, {opset}, is newer than the installed onnx {onnx.__version__}")
        specs = []
        for value in (each for each in model.graph.input if each.name not in initializers):
            builder.node = f"the input {value.name!r}"
            specs.append(_input(value))
    while True:
        imported = _import(model, specs, opset)
        if (fewer := _unified(specs, imported.signature.guards)) == specs:
            return imported
        specs = fewer


def _import(model: onnx.ModelProto, specs: Sequence[Input], opset: int) -> Imported:
    graph, names = model.graph, [each.name for each in model.graph.output]
    with Builder().in_use() as builder:
        scope: Scope = {spec.name: wrap(builder.add_input(spec.shape, spec.dtype)) for spec in specs}
        walker = Walker(model)
        outputs = {}
        for name, result in zip(names, walker.graph(graph, scope, opset), strict=True):
            builder.node = f"the output {name!r}"
            outputs[name] = _output(result).expr
        results = builder.checks.results(list(outputs.values()))

    inputs = tuple(
        dataclasses.replace(
            spec,
            rows=builder.rows.get(var),
            default=_DEFAULTS.get(spec.name) if index and spec.shape == specs[0].shape else None,
        )
        for index, (spec, var) in enumerate(zip(specs, builder.inputs, strict=True))
    )
    ignored = tuple(name for name in _FROM_TOKENIZERS if "input_ids" in scope and name not in scope)
    signature = Signature(
        inputs, builder.bounds, tuple(outputs), tuple(builder.guards), builder.checks.made, ignored
    )
    return Imported(
        builder.module(results, takes_shortcuts=True),
        signature,
        Naming(builder.layers, given=builder.given),
        original=Reference(model, signature, walker.variables(scope)),
        as_written=builder.module(results, takes_shortcuts=False),
    )
