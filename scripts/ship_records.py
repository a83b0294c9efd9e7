"""Tunes the layers whose records ship, on this machine's GPU, and keeps the best trials in schedules/tuned/.

python scripts/ship_records.py WORK_DIR
"""

import collections
import math
import shutil
import sys
import tempfile
from pathlib import Path

from tvm_fp8 import Recipe
from tvm_fp8.bench.grids import LLAMA_3_8B, QWEN_2_5_7B
from tvm_fp8.cli.tune import layer_of
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.schedules.core.records import shipped_folder, slowest_times, winner
from tvm_fp8.schedules.core.trials import DEFAULT, read_trials
from tvm_fp8.tuning.database import Database
from tvm_fp8.tuning.tasks import tasks_for
from tvm_fp8.tuning.tune import run_tasks

TRIALS = 24
# Past these, the tuner has found nothing better than the default.
ROWS = [(1, 1), (2, 16), (17, 32), (33, 64), (65, 128), (129, 256), (257, 512), (513, 1024)]


def keep_the_best(work_dir, target):
    """For each task: the default, and the winner, or else the config that came nearest."""
    tasks = collections.defaultdict(list)
    for trial in read_trials(work_dir, target):
        tasks[trial.kernel, trial.ranges].append(trial)
    with tempfile.TemporaryDirectory() as draft:
        with Database(Path(draft), target) as database:
            for trials in tasks.values():
                others = {config: math.prod(each) for config, each in slowest_times(trials).items()}
                del others[DEFAULT]
                best = winner(trials) if winner(trials) != DEFAULT else min(others, key=others.get)
                for trial in (each for each in trials if each.config in (DEFAULT, best)):
                    database.add(trial, trial.kernel)
        shutil.copytree(draft, shipped_folder(target), dirs_exist_ok=True)


if __name__ == "__main__":
    work_dir, target = Path(sys.argv[1]), resolve_target("cuda")
    layers = [layer_of(f"any,{n},{k}", Recipe(), "bfloat16", "float32") for n, k in LLAMA_3_8B + QWEN_2_5_7B]
    run_tasks(tasks_for(layers, target, ROWS), target, work_dir, TRIALS, None, 120, progress=True)
    keep_the_best(work_dir, target)
