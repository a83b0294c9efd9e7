"""Compares a compiled model with its original, on text."""

import math
import re
import statistics
from pydoc_data.topics import topics

import torch

from .model import Model
from .timing import median_seconds
from .torch_import import MainOutput, Source

_MAX_TOKENS, _WINDOW, _MAX_PASSAGES, _BATCH, _TIMED_TOKENS = 4096, 512, 64, 8, 128


def default_text() -> str:
    """Prose from the Python language reference, which comes with every Python."""
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    prose = [" ".join(p.split()) for p in paragraphs if re.match(r"[A-Z][a-z]+ ", p) and len(p) > 200]
    return "\n".join(dict.fromkeys(prose))


def _language_model(model: Model, original: MainOutput, source: Source, text: str) -> dict[str, float]:
    ids = torch.tensor(source.tokenizer(text[: 16 * _MAX_TOKENS], verbose=False)["input_ids"][:_MAX_TOKENS])
    if len(ids) < 2:
        raise ValueError("the text is too short: perplexity needs at least two tokens")
    losses, agreed, count = [0.0, 0.0], 0, 0
    for window in ids.split(min(_WINDOW, source.max_length or _WINDOW)):
        inputs = _with_defaults(window[None], source)
        logits = [run(*inputs)[0, :-1] for run in (original, model)]
        for index, each in enumerate(logits):
            losses[index] += float(torch.nn.functional.cross_entropy(each, window[1:], reduction="sum"))
        agreed += int((logits[0].argmax(-1) == logits[1].argmax(-1)).sum())
        count += len(window) - 1
    before, after = (math.exp(loss / count) for loss in losses)
    return {
        "tokens": len(ids),
        "perplexity_original": before,
        "perplexity_fp8": after,
        "perplexity_change": after / before - 1,
        "top1_agreement": agreed / count,
    }


def _encoder(model: Model, original: MainOutput, source: Source, text: str) -> dict[str, float]:
    """Each line is a passage. Its embedding is the mean output over its tokens, from a padded batch."""
    passages = [line for line in text.splitlines() if line.strip()][:_MAX_PASSAGES]
    longest = min(_WINDOW, source.max_length or _WINDOW)
    cosines = []
    for start in range(0, len(passages), _BATCH):
        rows = source.tokenizer(passages[start : start + _BATCH], truncation=True, max_length=longest)[
            "input_ids"
        ]
        padding = source.tokenizer.pad_token_id or 0
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, padding)
        mask = (torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]).long()
        inputs = _with_defaults(ids, source, attention_mask=mask)
        outputs = [run(*inputs).double() for run in (original, model)]
        pooled = [(output * mask[..., None]).sum(1) if output.ndim == 3 else output for output in outputs]
        cosines += torch.nn.functional.cosine_similarity(*pooled).tolist()
    return {"passages": len(cosines), "cosine_mean": statistics.mean(cosines), "cosine_min": min(cosines)}


def _with_defaults(ids: torch.Tensor, source: Source, **given: torch.Tensor) -> list[torch.Tensor]:
    return [ids, *(given.get(name, torch.full_like(ids, value)) for name, value in source.defaults.items())]


def compare(model: Model, source: Source, text: str) -> dict[str, float]:
    """Perplexity for a language model, and the cosine between embeddings for any other."""
    original = MainOutput(source)
    with torch.no_grad():
        figures = (_language_model if source.module.can_generate() else _encoder)(
            model, original, source, text
        )
        length = min(_TIMED_TOKENS, source.max_length or _TIMED_TOKENS)
        ids = source.examples["input_ids"].flatten().repeat(length)[None, :length]
        inputs = _with_defaults(ids, source)
        # Timed with the attention that transformers chooses, as its users would run it.
        original.inner.set_attn_implementation(source.module.config._attn_implementation)
        return figures | {
            "timed_tokens": length,
            "milliseconds_torch_cpu": 1e3 * median_seconds(lambda: original(*inputs)),
            "milliseconds_fp8": 1e3 * median_seconds(lambda: model(*inputs)),
        }
