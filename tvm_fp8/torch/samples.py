"""A user's text or tensors, as batches of a model's inputs."""

import inspect
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch.nn import Module

from ..quantization.quality import Task
from ..relax.calibration import JUDGED_BATCHES, as_batches
from ..runtime.tensors import wrap
from ..support.files import read_utf8

Batch = dict[str, Any]

_WINDOW, _PASSAGES = 512, 8  # in a batch
_MOST_TOKENS, _MOST_PASSAGES = 32768, 512
_JUDGED_TOKENS = 4096


def default_text() -> str:
    """Prose from the Python language reference, which comes with every Python."""
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    prose = [" ".join(p.split()) for p in paragraphs if re.match(r"[A-Z][a-z]+ ", p) and len(p) > 200]
    return "\n".join(dict.fromkeys(prose))


def read_text(path: Path) -> str:
    text = read_utf8(path)
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8 (it holds zero bytes, as UTF-16 does)")
    if len(text.split()) < 2 and len(text.strip()) < 8:
        raise ValueError(f"{path} holds too little text to run a model on")
    return text


def predicts_tokens(model: Module) -> bool:
    generates = getattr(model, "can_generate", lambda: False)()
    return bool(generates) and model.main_input_name == "input_ids" and not model.config.is_encoder_decoder


def task_of(model: Module) -> Task:
    problem = getattr(getattr(model, "config", None), "problem_type", None)
    return Task(predicts_tokens(model), problem in ("regression", "multi_label_classification"))


def max_length(model: Module, tokenizer: Any) -> int | None:
    limits = [
        getattr(getattr(model, "config", None), "max_position_embeddings", None),
        getattr(tokenizer, "model_max_length", None),
    ]
    for name, table in model.named_modules():  # RoBERTa's kind counts positions from after the padding's
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            limits.append(table.num_embeddings - table.padding_idx - 1)
    return min((limit for limit in limits if limit and 0 < limit < 2**31), default=None)


def _from_text(text: str, model: Module, tokenizer: Any) -> list[Batch]:
    if tokenizer is None:
        raise ValueError("text needs the model's tokenizer, and there is none: pass tensors of token ids")
    if (main := getattr(model, "main_input_name", "input_ids")) != "input_ids":
        raise ValueError(f"the model takes {main}, not text: calibrate it on tensors, from Python")
    longest = min(_WINDOW, max_length(model, tokenizer) or _WINDOW)
    if not text.strip():
        raise ValueError("the text is empty")
    if predicts_tokens(model):
        ids = torch.tensor(tokenizer(text[: 16 * _MOST_TOKENS], verbose=False)["input_ids"][:_MOST_TOKENS])
        if len(ids) < 2:
            raise ValueError("the text is too short: perplexity needs at least two tokens")
        return [{"input_ids": window[None]} for window in ids.split(longest)]
    passages, batches = [line for line in text.splitlines() if line.strip()][:_MOST_PASSAGES], []
    for start in range(0, len(passages), _PASSAGES):
        rows = tokenizer(passages[start : start + _PASSAGES], truncation=True, max_length=longest)[
            "input_ids"
        ]
        ids = torch.nn.utils.rnn.pad_sequence(
            list(map(torch.tensor, rows)), True, tokenizer.pad_token_id or 0
        )
        mask = torch.arange(ids.shape[1]) < torch.tensor(list(map(len, rows)))[:, None]
        batches.append({"input_ids": ids, "attention_mask": mask.long()})
    return batches


def _is_chat(data: Any) -> bool:
    is_list = isinstance(data, list | tuple) and bool(data)
    return is_list and all(isinstance(each, Mapping) and isinstance(each.get("role"), str) for each in data)


def _from_chats(chats: Sequence[Any], model: Module, tokenizer: Any) -> list[Batch]:
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("chat messages need the model's tokenizer, with a chat template")
    longest, batches, total = max_length(model, tokenizer) or _MOST_TOKENS, [], 0
    for chat in chats:
        if total < _MOST_TOKENS:
            ids = tokenizer.apply_chat_template(list(chat), return_dict=True)["input_ids"]
            batches.append({"input_ids": torch.tensor([ids[: min(longest, _JUDGED_TOKENS)]])})
            total += batches[-1]["input_ids"].numel()
    return batches


def _may_be_a_path(text: str) -> bool:
    """Some scripts have no spaces, so outside ASCII it takes a slash or a file's suffix."""
    is_one_word = len(text) < 256 and len(text.split()) == 1
    return is_one_word and (text.isascii() or bool(re.search(r"/|\.[A-Za-z]+$", text)))


def batches_of(data: Any, model: Module, tokenizer: Any) -> list[Batch]:
    """`data` is text, passages, the path of a text file, one chat or several, or batches of tensors."""
    if isinstance(data, os.PathLike):
        data = read_text(Path(data))
    elif isinstance(data, str) and _may_be_a_path(data):
        raise ValueError(f"{data!r} is too little text: to read a file, pass a pathlib.Path")
    elif isinstance(data, list | tuple) and data and all(isinstance(each, str) for each in data):
        data = "\n".join(data)
    if isinstance(data, str):
        batches = _from_text(data, model, tokenizer)
    elif _is_chat(data) or (isinstance(data, list | tuple) and data and all(map(_is_chat, data))):
        batches = _from_chats([data] if _is_chat(data) else data, model, tokenizer)
    else:
        batches = as_batches(data, list(inspect.signature(model.forward).parameters))
    like = next((each for each in model.parameters() if each.is_floating_point()), torch.empty(0))
    for batch in batches:
        for name, value in batch.items():
            if hasattr(value, "shape") or name == next(iter(batch)):
                tensor = torch.as_tensor(wrap(value, f"the calibration data for {name}").value)
                batch[name] = tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)
        if "input_ids" in batch:
            _check_ids(batch["input_ids"], model)
        batch |= _decoder_inputs(batch, model)
    return batches


def _decoder_inputs(batch: Batch, model: Module) -> Batch:
    """Inputs for a decoder, if the batch has none.

    It reads the encoder's text, or takes only its first step.
    """
    config: Any = getattr(model, "config", None)
    start = getattr(config, "decoder_start_token_id", None)
    is_needed = "decoder_input_ids" in inspect.signature(model.forward).parameters
    if start is None or not is_needed or batch.keys() & {"decoder_input_ids", "labels"}:
        return {}
    ids, first = batch.get("input_ids"), next(iter(batch.values()))
    starts = torch.full((len(first), 1), start, device=first.device)
    if ids is None or ids.max() >= config.get_text_config(decoder=True).vocab_size:
        return {"decoder_input_ids": starts}
    mask = {"decoder_attention_mask": batch["attention_mask"]} if "attention_mask" in batch else {}
    return {"decoder_input_ids": torch.cat([starts, ids[:, :-1]], 1)} | mask


def _check_ids(ids: torch.Tensor, model: Module) -> None:
    """On a GPU, an index past the table would spoil the whole process."""
    table = getattr(model, "get_input_embeddings", lambda: None)()
    if ids.numel() and isinstance(table, torch.nn.Embedding):
        for extreme in (int(ids.max()), int(ids.min())):
            if not 0 <= extreme < len(table.weight):
                last = len(table.weight) - 1
                raise ValueError(
                    f"the calibration data holds {extreme}, but the model knows only 0 to {last}"
                )


def judged(batches: Sequence[Batch], model: Module) -> Sequence[Batch]:
    """The batches that quality is measured on. Static scales come from all batches."""
    if not predicts_tokens(model):
        return batches[:JUDGED_BATCHES]
    starts = itertools.accumulate((batch["input_ids"].numel() for batch in batches), initial=0)
    return batches[: sum(start < _JUDGED_TOKENS for start in starts)]
