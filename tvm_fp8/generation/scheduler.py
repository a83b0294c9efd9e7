"""Decides which tokens each step takes. It knows no device.

A step either reads prompts or decodes, since attention has a kernel for each. A sequence starts once there
are pages for its longest reply, so that none has to give way later.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..relax.packing import PAGE_TOKENS
from .options import Options
from .pages import PADDING_PAGE, Pages, pages_for

_LEAST_COLUMNS = 64


class Limits(NamedTuple):
    sequences: int  # the most that run together
    tokens: int  # the most in one step. A longer prompt goes in chunks.
    keys: int  # a prefill's sequences times the longest, which is what its kernel copies out of the pages
    pads: bool  # whether decoding rounds its sizes up, so that a few CUDA graphs serve all


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, and then the reply so far
    longest: int  # the most tokens that it may reach
    end_tokens: Collection[int]
    options: Options
    key: bytes  # the seed of its random numbers
    logprobs: list[float] = field(default_factory=list)
    finish: str | None = None  # also "failed", or "dropped" if its caller wants no more
    pages: np.ndarray | None = None
    cached: int = 0  # the tokens that steps have taken
    kind: int = 0  # whether those have the rotary frequencies of a long sequence
    row: int | None = None  # in a step that is under way, and that chooses its next token

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.row is not None)

    @property
    def needed_pages(self) -> int:
        return pages_for(self.longest - 1)


class Step(NamedTuple):
    inputs: tuple[np.ndarray, ...]  # the graph's `StepInputs`, and then the sampler's settings
    choosers: list[tuple[int, Sequence]]  # the rows whose token counts
    is_decoding: bool


class Scheduler:
    """`grow` is asked for a cache of so many pages, and gives the number that it then has."""

    def __init__(self, limits: Limits, rotary_switch: int | None, grow: Callable[[int], int]) -> None:
        self._limits, self._switch, self._grow = limits, rotary_switch or math.inf, grow
        self.pages, self.waiting, self.running = Pages(), deque[Sequence](), list[Sequence]()

    def _kind(self, sequence: Sequence) -> int:
        return int(sequence.length > self._switch)

    def release_finished(self) -> None:
        """Also starts again each sequence that has outgrown its rotary frequencies."""
        running = []
        for each in self.running:
            if not each.finish and (each.row is not None or each.kind == self._kind(each)):
                running.append(each)
                continue
            assert each.pages is not None
            held = [] if each.finish == "failed" else each.tokens[: each.cached]
            self.pages.give_back(each.pages.tolist(), held, each.kind)
            if not each.finish:
                self.waiting.appendleft(each)
        self.running = running

    def forget_dropped(self) -> None:
        self.release_finished()
        self.waiting = deque(each for each in self.waiting if not each.finish)

    def restart(self, sequences: Iterable[Sequence]) -> None:
        """Recovers from an interruption at any point. Only each sequence's tokens are trusted."""
        self.pages, self.running = Pages(self.pages.count), []
        self.waiting = deque(each for each in sequences if not each.finish)
        for each in self.waiting:
            del each.tokens[each.prompt_length + len(each.logprobs) :]
            each.row = None
            _note_an_end(each)

    def _admit(self) -> None:
        while self.waiting and (room := self._limits.sequences - len(self.running)):
            first = self.waiting[0]
            if first.finish:
                self.waiting.popleft()
            elif taken := self.pages.take(first.needed_pages, first.tokens[:-1], self._kind(first)):
                first.pages, first.cached, first.kind = (
                    np.array(taken[0], np.int32),
                    taken[1],
                    self._kind(first),
                )
                self.running.append(self.waiting.popleft())
            else:
                wanted = sum(each.needed_pages for each in itertools.islice(self.waiting, room))
                if (count := self._grow(self.pages.in_use + wanted)) == self.pages.count:
                    return
                self.pages.grow(count)

    def next_step(self) -> Step | None:
        """None if all must wait for the step that is under way."""
        self.release_finished()
        self._admit()
        ready = [
            each for each in self.running if each.length < each.longest and each.kind == self._kind(each)
        ]
        if prompts := [each for each in ready if each.length - each.cached > 1]:
            return self._step(self._chunks(prompts), is_decoding=False)
        return self._step(dict.fromkeys(ready, 1), is_decoding=True) if ready else None

    def _chunks(self, prompts: list[Sequence]) -> dict[Sequence, int]:
        counts: dict[Sequence, int] = {}
        left, longest = self._limits.tokens, 0
        for each in prompts:
            count = min(left, each.length - each.cached)
            longest = max(longest, each.cached + count)
            if not count or (counts and (len(counts) + 1) * longest > self._limits.keys):
                break
            counts[each], left = count, left - count
        return counts

    def _step(self, counts: dict[Sequence, int], is_decoding: bool) -> Step:
        rows, columns = len(counts), pages_for(max(each.cached + count for each, count in counts.items()))
        if is_decoding and self._limits.pads:
            rows, columns = _rounded_up(rows, 4), _rounded_up(max(columns, _LEAST_COLUMNS), 1)
        table, sizes = np.full((rows, columns), PADDING_PAGE, np.int32), np.ones((3, rows), np.int32)
        tokens, settings, choosers = [], bytearray(), []
        for row, (each, count) in enumerate(counts.items()):
            assert each.pages is not None
            tokens += each.tokens[each.cached : each.cached + count] if each.row is None else [-1 - each.row]
            each.cached += count
            table[row, : len(each.pages)], sizes[:, row] = (
                each.pages[:columns],
                (count, each.cached, each.length),
            )
            settings += each.options.settings(each.key, each.cached)
            if each.cached == each.length:
                choosers.append((row, each))
        tokens += [0] * (rows - len(counts))
        settings += Options().settings(b"", 0) * (rows - len(counts))
        new, lengths, totals = sizes
        ends, own = np.cumsum(new), np.repeat(np.arange(rows), new)
        positions = np.arange(len(tokens)) + (lengths - ends)[own]
        slots = table[own, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        inputs = np.fromiter(tokens, np.int32)[None], positions, totals[own], slots, ends, lengths, table
        return Step((*inputs, np.frombuffer(settings, np.int32).reshape(rows, -1)), choosers, is_decoding)

    def record(self, step: Step, chosen: np.ndarray) -> None:
        """Takes in a step's tokens."""
        tokens, logprobs = chosen[:, 0].tolist(), chosen[:, 1].view(np.float32).tolist()
        for row, each in step.choosers:
            each.row = None
            if each.finish:
                continue
            if math.isnan(logprobs[row]):
                each.finish = "failed"
                continue
            each.tokens.append(tokens[row])
            each.logprobs.append(logprobs[row])
            _note_an_end(each)

    def expect(self, step: Step) -> None:
        """The next step may be made before this one's tokens are known."""
        for row, each in step.choosers:
            each.row = row


def _note_an_end(sequence: Sequence) -> None:
    if sequence.logprobs and sequence.tokens[-1] in sequence.end_tokens:
        sequence.finish = "stop"
    elif len(sequence.tokens) == sequence.longest:
        sequence.finish = "length"


def _rounded_up(size: int, steps: int) -> int:
    """Rounds up to one of so many sizes between two powers of two."""
    unit = max(1, (1 << size.bit_length() - 1) // steps)
    return -(-size // unit) * unit
