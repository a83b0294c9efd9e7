"""Compares a compiled model with its ONNX original."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from ..importers.signature import Input
from ..quantization.report import cosine_figures


def judge(
    model: onnx.ModelProto, inputs: Sequence[Input], batches: list[tuple], compiled: Callable[..., np.ndarray]
) -> dict[str, float]:
    """The cosine to the output of ONNX's reference evaluator, for each entry of each batch."""
    cosines = []
    for batch in batches:
        feeds = {spec.name: array for spec, array in zip(inputs, batch, strict=True)}
        outputs = ReferenceEvaluator(model).run([model.graph.output[0].name], feeds)[0], compiled(*batch)
        for before, after in zip(*(np.atleast_2d(each).astype(float) for each in outputs), strict=True):
            cosines.append(float(np.vdot(before, after) / (np.linalg.norm(before) * np.linalg.norm(after))))
    return cosine_figures(cosines) if cosines else {}
