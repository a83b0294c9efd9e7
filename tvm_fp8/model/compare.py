"""Compares a compiled model with its original."""

import warnings
from collections.abc import Sequence

import torch

from ..importers.torch.original import MainOutput, Source, example_inputs
from ..quantization.quality import compare
from ..support.timing import median_seconds
from ..torch.outputs import named_outputs
from ..torch.samples import Batch, judged, task_of
from .model import Model

_TIMED_TOKENS = 128
_SUSPICIOUS_ERROR = 0.5  # far beyond what FP8 does to a model's output


def _inputs(batch: Batch, source: Source) -> list[torch.Tensor]:
    first = next(iter(batch.values()))
    if missing := [name for name in source.examples if name not in batch and name not in source.defaults]:
        raise TypeError(f"a calibration batch lacks the input {missing[0]}")
    inputs = (
        batch.get(name, torch.full_like(first, source.defaults.get(name, 0))) for name in source.examples
    )
    return [each.to("cpu", torch.float32 if each.is_floating_point() else None) for each in inputs]


@torch.no_grad()
def judge(
    original: MainOutput, source: Source, batches: Sequence[Batch] | None, model: Model
) -> dict[str, float]:
    """Checks the model on an example, and gives its quality if there are batches to measure it on."""
    expected, got = (run(*example_inputs(source)).double() for run in (original, model))
    if got.shape != expected.shape:
        raise RuntimeError(f"TVM imported the model wrongly: its output is {got.shape}, not {expected.shape}")
    if not (got - expected).norm() <= _SUSPICIOUS_ERROR * expected.norm():
        error = float((got - expected).norm() / expected.norm())
        warnings.warn(
            f"on an example, the compiled model is off by {error:.0%} of the original's output", stacklevel=5
        )
    if not batches:
        return {}
    on_cpu = [
        dict(zip(source.examples, _inputs(batch, source), strict=True))
        for batch in judged(batches, source.module)
    ]
    names = model._program.signature.outputs
    return compare(
        lambda batch: dict(
            zip(names, named_outputs(original.inner(**batch, **source.options)).values(), strict=False)
        ),
        model.run,
        on_cpu,
        task_of(source.module),
        torch,
    )


@torch.no_grad()
def speed_of(model: Model, source: Source) -> dict[str, float]:
    original, length = MainOutput(source), min(_TIMED_TOKENS, source.max_length or _TIMED_TOKENS)
    inputs = _inputs(
        {"input_ids": source.examples["input_ids"].flatten().repeat(length)[None, :length]}, source
    )
    # Timed with the attention that transformers chooses, as its users would run it.
    original.inner.set_attn_implementation(source.module.config._attn_implementation)
    return {
        "timed_tokens": length,
        "milliseconds_torch_cpu": 1e3 * median_seconds(lambda: original(*inputs)),
        "milliseconds_fp8": 1e3 * median_seconds(lambda: model(*inputs)),
    }
