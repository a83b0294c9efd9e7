"""The loop of steps that all of a model's requests share, from any number of threads."""

import contextlib
from collections.abc import Collection, Iterator

from ..support.locks import lock_that_delays_forks
from .runner import Chosen, Runner
from .scheduler import Scheduler, Sequence, Step


class Engine:
    """It has no thread of its own: each caller takes steps for all, until its own sequences have ended."""

    def __init__(self, runner: Runner, rotary_switch: int | None) -> None:
        self._runner, self._lock = runner, lock_that_delays_forks()
        self.scheduler = Scheduler(runner.limits, rotary_switch, runner.grow_cache)
        self._sequences: dict[Sequence, None] = {}
        self._under_way: tuple[Step, Chosen] | None = None
        self._is_intact = True

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Ctrl-C may come between any two lines. The next change then starts from the tokens alone."""
        was_intact, self._is_intact = self._is_intact, False
        if not was_intact:
            with self._runner.on_device():
                self._runner.settle()
            self._under_way = None
            self.scheduler.restart(self._sequences)
        yield
        self._is_intact = True

    @contextlib.contextmanager
    def serving(self, sequences: Collection[Sequence]) -> Iterator[None]:
        try:
            with self._lock, self._changing():
                self._sequences |= dict.fromkeys(sequences)
                self.scheduler.waiting.extend(sequences)
            yield
        finally:
            for each in sequences:
                each.finish = each.finish or "dropped"
            # The garbage collector may close a stream within a step, which then frees its pages.
            if self._lock.acquire(blocking=False):
                try:
                    self._forget_dropped()
                finally:
                    self._lock.release()

    def _forget_dropped(self) -> None:
        with self._changing():
            self._sequences = {each: None for each in self._sequences if not each.finish}
            self.scheduler.forget_dropped()

    def step(self) -> None:
        """On a GPU it launches one step and then takes in the one before, so that the GPU never waits."""
        with self._lock, self._changing(), self._runner.on_device():
            step = self.scheduler.next_step()
            ended, self._under_way = self._under_way, step and (step, self._runner.launch(step))
            if not self._runner.looks_ahead:
                ended, self._under_way = self._under_way, None
            if ended:
                self.scheduler.record(ended[0], ended[1]())
            if self._under_way:
                self.scheduler.expect(self._under_way[0])
