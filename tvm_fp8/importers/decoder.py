"""What generation needs to know of a language model, beyond its graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Decoder:
    end_tokens: tuple[int, ...] = ()
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # which the template may name
    # In a sequence that is longer than this, every token has other rotary frequencies, as in LongRoPE.
    rotary_switch: int | None = None

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Decoder":
        decoder = Decoder(**{**fields, "end_tokens": tuple(fields["end_tokens"])})
        numbers = *decoder.end_tokens, decoder.rotary_switch or 0
        texts = *dict(decoder.special_tokens).values(), decoder.chat_template or ""
        if not all(type(each) is int for each in numbers) or not all(type(each) is str for each in texts):
            raise TypeError("its decoder has a field of the wrong type")
        return decoder
