"""Replays searches over the trials of an exhaustive run, with the cost model and at random.

tvm-fp8 tune --shape M,N,K --work-dir DIR --trials 1000 && python scripts/compare_search.py M,N,K DIR [DTYPE]
"""

import random
import statistics
import sys
from pathlib import Path

from tvm_fp8 import Recipe
from tvm_fp8.cli.tune import layer_of
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.schedules.core.trials import read_trials
from tvm_fp8.tuning.search import propose
from tvm_fp8.tuning.tasks import Task

SEEDS, BATCH = 20, 4

shape, folder, dtype = [*sys.argv[1:], "float32"][:3]
target = resolve_target(None)
op, (m,) = layer_of(shape, Recipe(), dtype, "float32")
trials = [
    each for each in read_trials(Path(folder), target) if (each.kernel, each.ranges) == (op.key, ((m, m),))
]
times = {each.config: each.seconds[0] for each in reversed(trials) if each.seconds}
space = {config: variant for config, variant in Task(op, ((m, m),)).space(target).items() if config in times}
budget, best = len(space) // 4, min(times[config] for config in space)


def guided(seed):
    tried = {}
    while len(tried) < budget:
        batch = propose(space, tried, min(BATCH, budget - len(tried)), target, seed)
        tried |= {config: times[config] for config in batch}
    return tried


print(f"{budget} of {len(space)} configs. Default over best: {times['default'] / best:.2f}.")
for name, search in (
    ("Cost model", guided),
    ("Random", lambda seed: random.Random(seed).sample(list(space), budget)),
):
    found = [min(times[config] for config in search(seed)) / best for seed in range(SEEDS)]
    close = sum(ratio <= 1.03 for ratio in found)
    print(f"{name}: a median of {statistics.median(found):.3f}, and within 3% in {close} of {SEEDS} searches")
