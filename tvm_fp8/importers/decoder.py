"""What generation needs to know of a language model, beyond its graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Decoder:
    end_tokens: tuple[int, ...] = ()
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # which the template may name
    # In a sequence that is longer than this, every token has other rotary frequencies, as in LongRoPE.
    rotary_switch: int | None = None
