"""Reads a prompt, in any of its forms, as checked token ids."""

import numbers
from collections.abc import Mapping
from typing import Any

from .text import Tokenizer

_FORMS = "a string, a list of chat messages or a list of token ids"


def listed(prompts: Any) -> list[Any]:
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    is_list = isinstance(prompts, list | tuple)
    if not is_list or any(isinstance(each, Mapping | numbers.Number) for each in prompts):
        raise TypeError(f"prompts must be a list, even of one prompt. Each is {_FORMS}.")
    return list(prompts)


def _check_messages(messages: Any, name: str) -> None:
    for nth, message in enumerate(messages):
        is_whole = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not is_whole or not (isinstance(message.get("content"), str | list) or "tool_calls" in message):
            raise ValueError(f"message {nth} of {name} must be a dict with a 'role' and a 'content'")


def token_ids(prompt: Any, name: str, tokenizer: Tokenizer | None, vocabulary: int) -> list[int]:
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(prompt, str | list | tuple):
        raise TypeError(f"{name} must be {_FORMS}, not {type(prompt).__name__}")
    if prompt and isinstance(prompt[0], str | Mapping):
        if tokenizer is None:
            raise ValueError(f"{name} is text, and the model has no tokenizer: give it token ids")
        if isinstance(prompt, str):
            prompt = tokenizer.encode(prompt)
        else:
            _check_messages(prompt, name)
            prompt = tokenizer.encode_chat(prompt)
    if not prompt:
        raise ValueError(f"{name} is empty")
    for kind in (kinds := set(map(type, prompt))):
        if kind is bool or not issubclass(kind, numbers.Integral):
            raise TypeError(f"{name} holds a {kind.__name__}, and a token id is a whole number")
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < vocabulary:
            raise ValueError(
                f"{name} holds the token id {token}, but the model knows only 0 to {vocabulary - 1}"
            )
    return list(prompt if kinds == {int} else map(int, prompt))
