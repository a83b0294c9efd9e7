"""Follows a sequence for its caller, and makes its reply."""

from dataclasses import dataclass

from .scheduler import Sequence
from .text import GrowingText, Tokenizer


@dataclass(frozen=True)
class Reply:
    text: str | None  # without special tokens or the stop string. None if the model has no tokenizer.
    tokens: list[int]  # with the one that ended it
    logprobs: list[float]  # of each token, before temperature, top-k and top-p
    finish: str  # "stop" or "length"


class Reader:
    """Other callers' steps may take a sequence past its stop string, so the reply ends where this says."""

    def __init__(self, sequence: Sequence, tokenizer: Tokenizer | None, streams: bool = False) -> None:
        self.sequence, self._tokenizer, stop = sequence, tokenizer, tuple(sequence.options.stop)
        self.growing = GrowingText(tokenizer, stop) if tokenizer and (stop or streams) else None
        self.finish: str | None = None
        self._count = 0

    def read(self) -> None:
        sequence, growing = self.sequence, self.growing
        finish = sequence.finish  # first, since another thread may be adding the last token
        while self._count < len(sequence.logprobs):
            token, self._count = sequence.tokens[sequence.prompt_length + self._count], self._count + 1
            if growing and token not in sequence.end_tokens:
                growing.add(token)
                if growing.has_stopped:
                    self.finish = sequence.finish = "stop"
                    return
        if finish == "failed":
            raise FloatingPointError(
                f"the model's logits hold NaN or infinity after {len(sequence.tokens)} tokens: "
                "its activations may overflow, which dtype='bfloat16' or 'float32' would prevent"
            )
        if finish and growing:
            growing.end()
        self.finish = finish

    def reply(self) -> Reply:
        assert self.finish
        tokens = self.sequence.tokens[self.sequence.prompt_length :][: self._count]
        if self.growing:
            text: str | None = self.growing.text
        else:
            words = [each for each in tokens if each not in self.sequence.end_tokens]
            text = self._tokenizer.decode(words) if self._tokenizer else None
        return Reply(text, tokens, self.sequence.logprobs[: self._count], self.finish)
