"""Converts between text and tokens as transformers does, without importing it."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..importers.decoder import Decoder

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # which the first bytes of a character decode to


class _GenerationTag(Extension):
    """Templates mark the assistant's words with it, for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(8)
def _template(source: str) -> jinja2.Template:
    """It comes from the model's folder, so it runs in a sandbox."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form)
    )
    return environment.from_string(source)


class Tokenizer:
    def __init__(self, source: str, decoder: Decoder) -> None:
        try:
            self._backend, self._decoder = tokenizers.Tokenizer.from_str(source), decoder
        except Exception as error:  # the library raises no narrower kind
            raise ValueError(f"the model's tokenizer.json is damaged: {error}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = {token.content: number for number, token in added.items() if token.special}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        text.encode()  # its error names a lone surrogate, and the tokenizer's does not
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if not self._decoder.chat_template:
            raise ValueError("the model has no chat template: give it text or token ids")
        variables = {"tools": None, "documents": None, **self._decoder.special_tokens}
        try:
            text = _template(self._decoder.chat_template).render(
                variables, messages=messages, add_generation_prompt=True
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the model's chat template refuses the messages: {error}") from error
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=True)


class GrowingText:
    """The text of a reply, token by token, up to the first stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self._decode, self._stop, self._reach = tokenizer.decode, stop, max(map(len, stop), default=0)
        self.text, self.has_stopped, self._unsure = "", False, ""
        # A token's text may depend on the one before, so the last piece is decoded again with each new one.
        self._last: list[int] = []
        self._new: list[int] = []

    def add(self, token: int) -> None:
        self._new.append(token)
        self._unsure = self._decode(self._last + self._new)[len(self._decode(self._last)) :]
        start, whole = max(0, len(self.text) - self._reach), self.text + self._unsure
        if found := [at for each in self._stop if (at := whole.find(each, start)) >= 0]:
            self.text, self.has_stopped, self._unsure = whole[: min(found)], True, ""
        elif self._unsure and not self._unsure.endswith(_BROKEN):
            self.text, self._unsure, self._last, self._new = whole, "", self._new, []

    def end(self) -> None:
        self.text, self._unsure = self.text + self._unsure, ""

    def settled(self) -> int:
        """The length of the text, less an end that may yet become a stop string."""
        starts = range(max(0, len(self.text) - self._reach), len(self.text))
        open_ends = (at for at in starts if any(each.startswith(self.text[at:]) for each in self._stop))
        return next(open_ends, len(self.text))
