"""Compares a compiled model with its ONNX original."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from ..quantization.quality import Task, compare
from .model import Model


def judge(
    original: onnx.ModelProto, batches: Sequence[dict[str, np.ndarray]], model: Model
) -> dict[str, float]:
    if not batches:
        return {}
    names, evaluator = model._program.signature.outputs, ReferenceEvaluator(original)
    return compare(
        lambda batch: dict(zip(names, evaluator.run(None, dict(batch)), strict=False)),
        model.run,
        batches,
        Task(),
        np,
    )
