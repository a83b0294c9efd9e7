"""A quantized model's quality: each output gets a measure, and their figures go into one mapping.

The main output's figures stand under their own names. With several outputs, those of each also stand
under the output's name and a dot, as in "end_logits.kl_divergence".
"""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from .measures import Array, Batch, Classes, Embeddings, Labels, Measure, NextTokens, Positions, Values

Outputs = Mapping[str, Array]
Quality = Mapping[str, float]

_NARROWEST_EMBEDDING = 32  # a shorter vector with no telling name is taken for scores or targets
_EMBEDDING = re.compile(r"hidden_state|embed|pooler")
# An output is told by the first of these that it has. The main one has a cosine too, which is not shown.
_SENTENCES = {
    "perplexity_original": (
        "Perplexity on {tokens} tokens: {perplexity_original:.2f} originally, {perplexity_fp8:.2f} in FP8 "
        "({perplexity_change:+.2%}). The top token is the same {top1_agreement:.1%} of the time. "
        "KL divergence: {kl_divergence:.3g}."
    ),
    "kl_divergence": (
        "Of {predictions} predictions, {top1_agreement:.1%} are the same. KL divergence: {kl_divergence:.3g}."
    ),
    "error_over_spread": (
        "{values} values are off by {error_over_spread:.1%} of their standard deviation, "
        "and by {largest_difference:.3g} at worst."
    ),
    "cosine_mean": (
        "Cosine to the original on {passages} samples: "
        "{cosine_mean:.4f} on average, {cosine_min:.4f} at worst."
    ),
    "label_agreement": "Of {labels} labels, {label_agreement:.1%} are the same.",
}


class Task(NamedTuple):
    """What a model's config says of its logits, which their name and shape do not."""

    predicts_tokens: bool = False
    has_no_softmax: bool = False  # as in regression, and where several labels may hold at once


def measures_for(outputs: Outputs, batch: Batch, task: Task, xp: ModuleType) -> dict[str, Measure]:
    def kind(name: str, output: Array) -> type[Measure]:
        if "float" not in str(output.dtype):
            return Labels
        if task.predicts_tokens and "input_ids" in batch and name == next(iter(outputs)):
            return NextTokens
        if output.ndim < 2:
            return Values
        if name.endswith(("start_logits", "end_logits")) and output.ndim == 2:
            return Positions
        if "logits" in name:
            classes = output.shape[1 if output.ndim == 4 else -1]
            return Values if classes == 1 or task.has_no_softmax else Classes
        if output.shape[-1] >= _NARROWEST_EMBEDDING or output.ndim >= 4:
            return Embeddings
        return Embeddings if _EMBEDDING.search(name) and output.shape[-1] > 1 else Values

    return {name: kind(name, output)(name, xp) for name, output in outputs.items()}


def compare(
    original: Callable[[Batch], Outputs],
    quantized: Callable[[Batch], Outputs],
    batches: Sequence[Batch],
    task: Task,
    xp: ModuleType,
) -> dict[str, float]:
    measures: dict[str, Measure] = {}
    for batch in batches:
        before, after = original(batch), quantized(batch)
        if not measures:
            measures = measures_for(before, batch, task, xp)
            main = next(iter(measures.values()))
            # The cosine of the main output is part of the interface, for every model but a language model.
            cosine = [] if isinstance(main, NextTokens | Labels | Embeddings) else [_cosine_of(main, before)]
        for measure in (*measures.values(), *cosine):
            old, new = before[measure.name], after[measure.name]
            if tuple(old.shape) != tuple(new.shape):
                raise ValueError(
                    f"the output {measure.name!r} cannot be judged: its shape is {tuple(old.shape)}, "
                    f"and after quantization {tuple(new.shape)}"
                )
            measure.add(old, new, batch)
    found = {name: measure.figures() for name, measure in measures.items()}
    quality = found[main.name] | (cosine[0].figures() if cosine else {})
    for name, figures in found.items() if len(found) > 1 else ():
        quality |= {f"{name}.{key}": value for key, value in figures.items()}
    return quality


class _WholeBatches(Embeddings):
    """Takes the cosine of a whole batch. With one number for each sample, its own would be only a sign."""

    def rows(self, output: Array, batch: Batch) -> Array:
        return output.reshape(1, -1)


def _cosine_of(main: Measure, outputs: Outputs) -> Embeddings:
    shape = outputs[main.name].shape
    return (_WholeBatches if tuple(shape[1:]) in ((), (1,)) else Embeddings)(main.name, main.xp)


def by_output(quality: Quality) -> dict[str, Quality]:
    """The figures of each output. If there is only one, it has no name."""
    outputs: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for key, value in quality.items():
        name, _, figure = key.rpartition(".")
        outputs[name][figure] = value
    return {name: figures for name, figures in outputs.items() if name or len(outputs) == 1}


def error_of(quality: Quality) -> float:
    """What a budget limits: the error of the worst output, or NaN if any has none.

    Labels flip at the slightest change near a tie, so they count only if the model gives nothing else.
    """
    outputs = list(by_output(quality).values())
    smooth = [figures for figures in outputs if "label_agreement" not in figures]
    return float(np.max([_error(figures) for figures in smooth or outputs]))


def _error(figures: Quality) -> float:
    """The first three are on one scale: each is about half the square of a small relative change."""
    if "kl_divergence" in figures:
        return figures["kl_divergence"]
    if "error_over_spread" in figures:
        return figures["error_over_spread"] ** 2 / 2
    return 1 - figures["cosine_mean" if "cosine_mean" in figures else "label_agreement"]


def sentences(quality: Quality, most: int | None = None) -> list[str]:
    """A sentence for each output. Of more than `most`, it tells the main one and the worst others."""
    outputs = by_output(quality)
    names = list(outputs)
    if most is not None and len(names) > most:
        names[1:] = sorted(names[1:], key=lambda name: -_error(outputs[name]))[: most - 1]
    lines = []
    for name in names:
        figures = outputs[name]
        sentence = next(text for key, text in _SENTENCES.items() if key in figures)
        sentence += " {order_agreement:.1%} of their pairs keep their order." * ("order_agreement" in figures)
        lines.append(f"{name}: " * bool(name) + sentence.format(**figures))
    if others := len(outputs) - len(names):
        lines.append(f"The error of {others} more outputs is no larger.")
    return lines
