"""How far a quantized model's output is from the original's."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional as F

from ..quantization.report import cosine_figures
from .samples import Batch

Run = Callable[[Batch], torch.Tensor]


def main_output(output: Any) -> torch.Tensor:
    while not isinstance(output, torch.Tensor):
        if isinstance(output, Mapping):
            output = [value for name, value in output.items() if name != "loss"]
        output = next(iter(output))
    return output


def predictions(logits: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probabilities of each token that has one before it, and those tokens."""
    ids = batch["input_ids"]
    mask = batch.get("attention_mask", torch.ones_like(ids)).bool()
    counts = mask[:, :-1] & mask[:, 1:]
    return logits[:, :-1][counts].float().log_softmax(-1), ids[:, 1:][counts]


def embeddings(output: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Of unit length, one for each passage: the mean over its tokens, or else its whole output."""
    output, mask = torch.atleast_2d(output.float()), batch.get("attention_mask")
    if output.ndim == 3 and "input_ids" in batch:
        output = (output if mask is None else output * mask[..., None]).sum(1)
    return F.normalize(output.flatten(1).double())


def _language_model(original: Run, quantized: Run, batches: Sequence[Batch]) -> dict[str, float]:
    sums, count = torch.zeros(4, dtype=torch.float64), 0
    for batch in batches:
        (before, tokens), (after, _) = (predictions(run(batch), batch) for run in (original, quantized))
        losses = (F.nll_loss(each, tokens, reduction="none") for each in (before, after))
        divergence = F.kl_div(after, before, reduction="none", log_target=True).sum(1)
        terms = (*losses, before.argmax(1) == after.argmax(1), divergence)
        sums += torch.stack([each.double().sum() for each in terms]).cpu()
        count += len(tokens)
    if not count:
        raise ValueError("the data is too short: perplexity needs at least two tokens in a row")
    loss_before, loss_after, agreement, divergence = (sums / count).tolist()
    return {
        "tokens": sum(int(each.get("attention_mask", each["input_ids"] * 0 + 1).sum()) for each in batches),
        "perplexity_original": math.exp(loss_before),
        "perplexity_fp8": math.exp(loss_after),
        "perplexity_change": math.expm1(loss_after - loss_before),
        "top1_agreement": agreement,
        "kl_divergence": divergence,
    }


def _encoder(original: Run, quantized: Run, batches: Sequence[Batch]) -> dict[str, float]:
    cosines = []
    for batch in batches:
        before, after = (embeddings(run(batch), batch) for run in (original, quantized))
        cosines += (before * after).sum(1).tolist()
    return cosine_figures(cosines)


@torch.no_grad()
def compare(
    original: Run, quantized: Run, batches: Sequence[Batch], is_language_model: bool
) -> dict[str, float]:
    return (_language_model if is_language_model else _encoder)(original, quantized, batches)
