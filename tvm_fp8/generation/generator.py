"""`generate` and `stream`: each checks its requests, and then takes steps until they have ended."""

import collections
import hashlib
import os
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from tvm import ir
from tvm.runtime import Device, Module, Tensor

from ..relax.packing import PAGE_TOKENS
from . import scheduler
from .cache import Cache
from .engine import Engine
from .options import Options
from .prompts import listed, token_ids
from .replies import Reader, Reply
from .runner import GpuRunner, Runner
from .step_graph import StepGraph
from .text import Tokenizer


class TextGenerator:
    """`build` compiles a graph. That waits for the first request that is sound."""

    def __init__(
        self,
        step: StepGraph,
        tokenizer: str | None,
        weights: Sequence[Tensor],
        device: Device,
        cache_tokens: int | None,
        build: Callable[[ir.IRModule], Module],
    ) -> None:
        self._step, self._weights, self._device, self._build = step, weights, device, build
        self.tokenizer = Tokenizer(tokenizer, step.decoder) if tokenizer else None
        self.cache = Cache(step.packed.pools, device, cache_tokens)
        self._engine: Engine | None = None
        self._starting = threading.Lock()

    def engine(self) -> Engine:
        with self._starting:
            if self._engine is None:
                kind, packed = GpuRunner if self._device.type == "cuda" else Runner, self._step.packed
                library = self._build(packed.graph)
                runner = kind(library, self._device, self._weights, self.cache, packed.vocabulary)
                self._engine = Engine(runner, self._step.decoder.rotary_switch)
        return self._engine

    def _sequences(self, prompts: Mapping[str, Any], options: Options) -> list[scheduler.Sequence]:
        """A prompt's random numbers follow from the seed, from itself, and from how often it came before."""
        if options.stop and not self.tokenizer:
            raise ValueError("stop strings need a tokenizer, and the model has none")
        special = self.tokenizer.special_ids if self.tokenizer else {}
        ends = {*self._step.decoder.end_tokens, *(special[each] for each in options.stop if each in special)}
        seed = os.urandom(16) if options.seed is None else int(options.seed)
        sequences, seen, context = [], collections.Counter[tuple](), self._step.context
        for name, prompt in prompts.items():
            tokens, key = token_ids(prompt, name, self.tokenizer, self._step.packed.vocabulary), b""
            if len(tokens) >= context:
                raise ValueError(
                    f"{name} has {len(tokens)} tokens, "
                    f"and the model's context of {context} must hold the reply too"
                )
            if options.temperature:
                seen[tuple(tokens)] += 1
                key = hashlib.blake2b(repr((seed, tokens, seen[tuple(tokens)])).encode()).digest()
            longest = min(len(tokens) + int(options.max_new_tokens), context)
            sequences.append(scheduler.Sequence(tokens, longest, ends, options, key))
            if sequences[-1].needed_pages > self.cache.most_pages:
                advice = "raise cache_tokens" if self.cache.is_given else "free some memory"
                raise ValueError(
                    f"{name} and its reply need a cache of {longest - 1} tokens, and there is room for "
                    f"{self.cache.most_pages * PAGE_TOKENS}: lower max_new_tokens, or {advice}"
                )
        return sequences

    def generate(self, prompts: Any, options: Options) -> list[Reply]:
        sequences = self._sequences(
            {f"prompt {nth}": each for nth, each in enumerate(listed(prompts))}, options
        )
        if not sequences:
            return []
        engine, readers = self.engine(), [Reader(each, self.tokenizer) for each in sequences]
        with engine.serving(sequences):
            unfinished = readers
            while unfinished:
                engine.step()
                for reader in unfinished:
                    if reader.growing or reader.sequence.finish:
                        reader.read()
                unfinished = [each for each in unfinished if not each.finish]
        return [each.reply() for each in readers]

    def stream(self, prompt: Any, options: Options) -> Generator[str, None, Reply]:
        if not self.tokenizer:
            raise ValueError("a stream gives text, and the model has no tokenizer: use generate")
        (sequence,) = self._sequences({"the prompt": prompt}, options)
        return _pieces(self.engine(), Reader(sequence, self.tokenizer, streams=True))


def _pieces(engine: Engine, reader: Reader) -> Generator[str, None, Reply]:
    assert reader.growing
    sent, growing = 0, reader.growing
    with engine.serving([reader.sequence]):
        while not reader.finish:
            engine.step()
            reader.read()
            if not reader.finish and (end := growing.settled()) > sent:
                yield growing.text[sent:end]
                sent = end
    if growing.text[sent:]:
        yield growing.text[sent:]
    return reader.reply()
