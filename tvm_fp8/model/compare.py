"""Compares a compiled model with its torch original."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch

from ..importers.imported import Original
from ..importers.torch.original import MainOutput, Source
from ..importers.torch.streamed import hold_weights
from ..support.timing import median_seconds
from ..torch.samples import Batch, judged, task_of
from .model import Model
from .quality import inputs_in, quality_of

_TIMED_TOKENS = 128
_SUSPICIOUS_ERROR = 0.5  # far beyond what FP8 does to a model's output


def judge(original: Original, source: Source, batches: Sequence[Batch], model: Model) -> dict[str, float]:
    """Tries the model on an example, and gives its quality if there are batches to measure it on."""
    examples = original.examples()
    expected, got = (
        next(iter(run(examples).values())).astype(float) for run in (original.outputs, model.run)
    )
    if got.shape != expected.shape:
        raise RuntimeError(f"TVM imported the model wrongly: its output is {got.shape}, not {expected.shape}")
    is_finite = np.isfinite(expected)
    error, size = (
        np.linalg.norm(each) for each in (got[is_finite] - expected[is_finite], expected[is_finite])
    )
    if not error <= _SUSPICIOUS_ERROR * size:
        warnings.warn(
            f"on an example, the compiled model is off by {error / size:.0%} of the original's output",
            stacklevel=5,
        )
    return quality_of(original, batches and judged(batches, source.module), task_of(source.module), model)


@torch.no_grad()
def speed_of(model: Model, source: Source) -> dict[str, float]:
    original, length = MainOutput(source), min(_TIMED_TOKENS, source.max_length or _TIMED_TOKENS)
    ids = source.examples["input_ids"].flatten().repeat(length)[None, :length]
    inputs = [torch.tensor(each) for each in inputs_in({"input_ids": ids}, model._program.signature).values()]
    # Timed with the attention that transformers chooses, as its users would run it.
    original.inner.set_attn_implementation(source.module.config._attn_implementation)
    hold_weights(original.inner)
    return {
        "timed_tokens": length,
        "milliseconds_torch_cpu": 1e3 * median_seconds(lambda: original(*inputs)),
        "milliseconds_fp8": 1e3 * median_seconds(lambda: model(*inputs)),
    }
