"""Tunes the layers whose records ship, on this machine's GPU, and keeps the winners in schedules/tuned/.

python docs/ship_records.py WORK_DIR
"""

import shutil
import sys
import tempfile
from pathlib import Path

from tvm_fp8 import Recipe
from tvm_fp8.cli.bench import LLAMA_3_8B, QWEN_2_5_7B
from tvm_fp8.cli.tune import layer_of
from tvm_fp8.frontends.tune import run_tasks
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.schedules.records import shipped_folder
from tvm_fp8.schedules.trials import DEFAULT, read_trials
from tvm_fp8.tuning.database import Database
from tvm_fp8.tuning.tasks import tasks_for

TRIALS = 24
# Past these, an exhaustive search finds nothing better than the default.
ROWS = [(1, 1), (2, 16), (17, 32), (33, 64), (65, 128), (129, 256), (257, 512), (513, 1024)]

work_dir, target = Path(sys.argv[1]), resolve_target("cuda")
layers = [layer_of(f"any,{n},{k}", Recipe(), "bfloat16", "float32") for n, k in LLAMA_3_8B + QWEN_2_5_7B]
results = run_tasks(tasks_for(layers, target, ROWS), target, work_dir, TRIALS, None, 120, progress=True)
winners = {(each.kernel, each.rows): each.config for each in results if each.config != DEFAULT}

with tempfile.TemporaryDirectory() as draft:
    with Database(Path(draft), target) as database:
        for trial in read_trials(work_dir, target):
            winner = winners.get((trial.kernel, trial.rows))
            if winner and trial.config in (DEFAULT, winner):
                database.add(trial)
    shutil.copytree(draft, shipped_folder(target), dirs_exist_ok=True)
print(f"{len(winners)} of {len(results)} tasks have a winner. They are in {shipped_folder(target)}.")
