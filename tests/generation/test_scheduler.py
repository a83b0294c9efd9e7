"""The engine on a stand-in for the model, whose next token is a hash of all that its pages hold."""

import contextlib
import random
import sys
import zlib

import numpy as np
import pytest

from tvm_fp8.generation.engine import Engine
from tvm_fp8.generation.options import Options
from tvm_fp8.generation.scheduler import Limits, Sequence
from tvm_fp8.relax.packing import PAGE_TOKENS

END, SWITCH = 0, 70


def next_token(tokens, kinds):
    return zlib.crc32(np.array([tokens, kinds], np.int64).tobytes()) % 40


class Hasher:
    def __init__(self, looks_ahead, most_pages=24):
        self.looks_ahead, self.most_pages, self.limits = (
            looks_ahead,
            most_pages,
            Limits(5, 37, 200, looks_ahead),
        )
        self.pages, self.chosen, self.taken = 0, np.zeros((8, 2), np.int32), 0
        self.slots = np.full((3, (most_pages + 1) * PAGE_TOKENS), -1)

    on_device = contextlib.nullcontext

    def settle(self):
        pass

    def grow_cache(self, wanted):
        self.pages = min(max(wanted, self.pages), self.most_pages)
        return self.pages

    def launch(self, step):
        (tokens,), positions, totals, slots, ends, lengths, table, _ = step.inputs
        assert len(tokens) <= self.limits.tokens and table.max() <= self.pages
        tokens = np.where(tokens < 0, self.chosen[np.maximum(-1 - tokens, 0), 0], tokens)
        self.slots[:, slots] = tokens, totals > SWITCH, positions
        self.taken += len(tokens)
        for row in range(len(ends)):
            places = np.arange(lengths[row])
            *held, own = self.slots[:, table[row, places // PAGE_TOKENS] * PAGE_TOKENS + places % PAGE_TOKENS]
            assert own.tolist() == places.tolist()
            self.chosen[row, 0] = next_token(*held)
        return self.chosen.copy().copy


def alone(prompt, longest):
    tokens = list(prompt)
    while len(tokens) < longest and (len(tokens) == len(prompt) or tokens[-1] != END):
        tokens.append(next_token(tokens, [len(tokens) > SWITCH] * len(tokens)))
    return tokens


def request(prompt, new):
    return Sequence(list(prompt), len(prompt) + new, {END}, Options(), b"")


def finish(engine, sequences):
    with engine.serving(sequences):
        while not all(each.finish for each in sequences):
            engine.step()


def assert_right(sequences):
    for each in sequences:
        assert each.tokens == alone(each.tokens[: each.prompt_length], each.longest)
        assert each.finish == ("stop" if each.tokens[-1] == END else "length")


@pytest.mark.parametrize("looks_ahead", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_requests_that_share_starts_wait_and_are_dropped(seed, looks_ahead):
    draw, engine = random.Random(seed), Engine(Hasher(looks_ahead), SWITCH)
    starts = [[draw.randrange(40) for _ in range(150)] for _ in range(3)]
    for _ in range(6):
        sequences = [
            request(draw.choice(starts)[: draw.randint(1, 150)], draw.randint(1, 60)) for _ in range(12)
        ]
        with engine.serving(sequences[:4]):
            for _ in range(draw.randrange(12)):
                engine.step()
            finish(engine, sequences[4:8])
        finish(engine, sequences[8:])
        assert_right(sequences[4:])
        starts[draw.randrange(3)] = (draw.choice(sequences).tokens + starts[0])[:150]
        assert engine.scheduler.pages.in_use == 0 and not engine.scheduler.waiting


def test_a_chat_reads_only_what_is_new():
    engine = Engine(runner := Hasher(looks_ahead=True), SWITCH)
    finish(engine, [first := request([7] * 100, 20)])
    before = runner.taken
    finish(engine, [second := request([*first.tokens, 1, 2, 3], 1)])
    assert_right([second])
    assert runner.taken - before <= PAGE_TOKENS + 3


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_ctrl_c_at_any_line_spares_other_requests_and_frees_the_pages(looks_ahead):
    def interrupt(frame, event, _):
        nonlocal lines
        if "tvm_fp8/generation" not in frame.f_code.co_filename or frame.f_code.co_name == "step":
            return None
        lines -= event == "line"
        if lines == 0:
            raise KeyboardInterrupt
        return interrupt

    interrupted = 0
    for count in range(1, 1500, 3):
        engine, lines = Engine(Hasher(looks_ahead), SWITCH), count
        other, own = request([3] * 66, 9), request([5] * 20, 9)
        with engine.serving([other]):
            with contextlib.suppress(KeyboardInterrupt), engine.serving([own]):
                sys.settrace(interrupt)
                try:
                    while not own.finish:
                        engine.step()
                finally:
                    sys.settrace(None)
            interrupted += lines <= 0
            while not other.finish:
                engine.step()
        assert_right([other])
        assert engine.scheduler.pages.in_use == 0
    assert interrupted > 200
