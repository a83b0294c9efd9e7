"""Timing a call on the host."""

import statistics
import time
import timeit
from collections.abc import Callable


def median_seconds(call: Callable[[], object], repeats: int = 9) -> float:
    time.sleep(0.3)  # the threads of whatever ran before spin for a while, and would compete
    call()
    return statistics.median(timeit.repeat(call, number=1, repeat=repeats))
