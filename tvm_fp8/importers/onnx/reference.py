"""An ONNX model as ONNX's reference evaluator runs it, to check the import against."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import version_converter
from onnx.reference import ReferenceEvaluator

from ..guards import holds, sizes_in
from ..imported import Probe, Unchecked
from ..signature import Input, Signature

Arrays = Mapping[str, np.ndarray]

# Those that are tried for a free size. The evaluator is slow, so the small ones come first.
_SIZES = (4, 6, 8, 16, 32, 64, 128, 224, 256, 2, 3, 1)
_MOST_TRIES = 10_000
# The evaluator lacks the older versions of these, or gives them the newer meaning.
_EVALUATED_SINCE = {"DequantizeLinear": 19, "Softmax": 13, "LogSoftmax": 13, "Hardmax": 13}


class Result(NamedTuple):
    """An output of a node, and the variable that holds it."""

    node: str
    name: str
    variable: str


def _evaluated_since(node: onnx.NodeProto) -> int:
    """The evaluator broadcasts only as NumPy does, which ONNX took up in opset 7."""
    return (
        7
        if any(each.name == "broadcast" for each in node.attribute)
        else _EVALUATED_SINCE.get(node.op_type, 0)
    )


def _allowed_sizes(signature: Signature) -> dict[str, int]:
    """Small sizes that the guards allow. They differ where they may, to show a mix-up of axes."""
    labels, tries = list(signature.bounds), iter(range(_MOST_TRIES))

    def extended(chosen: dict[str, int]) -> Iterator[dict[str, int]]:
        if len(chosen) == len(labels):
            yield chosen
            return
        label = labels[len(chosen)]
        least, most = signature.bounds[label]
        for size in dict.fromkeys((2 + len(chosen) % 4, *chosen.values(), *_SIZES, least, 2 * least)):
            more = chosen | {label: size}
            guards = (guard for guard in signature.guards if sizes_in(guard) <= more.keys())
            if least <= size <= (most or size) and next(tries, None) is not None:
                yield from extended(more) if all(holds(guard, more) for guard in guards) else ()

    if (sizes := next(extended({}), None)) is None:
        raise Unchecked("no small sizes were found that it takes")
    return sizes


def _invented(spec: Input, sizes: Mapping[str, int], fill: int | None) -> np.ndarray:
    """Integers are `fill`, or else at random."""
    shape = [sizes[size] if isinstance(size, str) else size for size in spec.shape]
    random = np.random.default_rng(list(spec.name.encode()))
    values: Any
    if "float" in spec.dtype:  # a vector is often a scale or a variance
        values = random.standard_normal(shape) if len(shape) > 1 else random.uniform(0.5, 2, shape)
    elif spec.default is not None or (fill is not None and spec.rows is None):
        values = np.full(shape, fill if spec.default is None else spec.default)
    else:
        values = random.integers(
            0, min(spec.rows or 2, 1 + np.iinfo(spec.dtype).max if spec.rows else 2), shape
        )
    return np.asarray(values).astype(spec.dtype)


class Reference:
    invents_examples = True

    def __init__(self, model: onnx.ModelProto, signature: Signature, results: Sequence[Result]) -> None:
        self._model, self._signature, self._results = model, signature, results
        self._last: tuple[Arrays, Arrays] | None = None

    @functools.cached_property
    def _evaluator(self) -> ReferenceEvaluator:
        model = self._model
        opset = min(
            (each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=1
        )
        needed = max(map(_evaluated_since, model.graph.node), default=0)
        if opset < needed:
            model = version_converter.convert_version(model, needed)
        return ReferenceEvaluator(model)

    def examples(self) -> Arrays:
        """An ONNX model comes with none, so they are made up, until the evaluator takes them."""
        sizes = _allowed_sizes(self._signature)
        for fill in (None, 1, 0):
            inputs = {spec.name: _invented(spec, sizes, fill) for spec in self._signature.inputs}
            try:
                self._last = inputs, self.outputs(inputs)
                return inputs
            except Exception as error:  # its operators raise whatever NumPy does
                reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise Unchecked(f"ONNX's reference evaluator fails on made-up inputs ({reason})")

    def outputs(self, inputs: Arrays) -> Arrays:
        if self._last and self._last[0] is inputs:
            return self._last[1]
        with np.errstate(all="ignore"):
            arrays = map(np.asarray, self._evaluator.run(list(self._signature.outputs), dict(inputs)))
        return {
            name: array.astype(np.float32) if array.dtype.name.startswith("float4") else array
            for name, array in zip(self._signature.outputs, arrays, strict=True)
        }

    def probes(self, inputs: Arrays) -> Iterator[Probe]:
        with np.errstate(all="ignore"):
            values = self._evaluator.run(None, dict(inputs), intermediate=True)
        return (Probe(node, [variable], np.asarray(values[name])) for node, name, variable in self._results)
