"""Writes trials as MetaSchedule's JSON database. Its own writer appends, which a kill can leave torn."""

import contextlib
import json
from pathlib import Path

from tvm import ir, s_tir, tirx
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..schedules.core import trials as stored
from ..schedules.core.trials import Trial
from ..support.files import locked, write_atomically


def stand_in(name: str) -> ir.IRModule:
    """An empty workload. A trace annotates it with a config, from which the kernel is made."""
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", tirx.Evaluate(0)))
    attrs = {"global_symbol": "main", "s_tir": True, f"{stored.ANNOTATION}task": name}
    return ir.IRModule({"main": tirx.PrimFunc([], root).with_attr(attrs)})


class Database(contextlib.ExitStack):
    """One architecture's trials, locked against other runs while it is open."""

    def __init__(self, work_dir: Path, target: Target) -> None:
        super().__init__()
        self._target, self._folder = target, work_dir / stored.architecture(target)
        stored.read_trials(work_dir, target)  # nothing is made beside a foreign database
        self._folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as opening:
            opening.enter_context(locked(self._folder, "tuning run"))
            self.trials = stored.read_trials(work_dir, target)
            self._lines = {
                name: stored.read_lines(self._folder / name) for name in (stored.WORKLOADS, stored.RECORDS)
            }
            self._check_workloads()
            self.push(opening.pop_all())

    def _check_workloads(self) -> None:
        workloads = self._lines[stored.WORKLOADS]
        try:
            for line in workloads:
                _, _ = map(str.strip, json.loads(line))
            for line in self._lines[stored.RECORDS]:
                workloads[json.loads(line)[0]]
        except (ValueError, TypeError, IndexError) as error:
            raise ValueError(f"{self._folder / stored.WORKLOADS} is damaged or missing") from error

    def _append(self, name: str, line: str) -> None:
        self._lines[name].append(line)
        write_atomically(self._folder / name, "".join(f"{each}\n" for each in self._lines[name]).encode())

    def add(self, trial: Trial, task_name: str = "") -> None:
        """Trials with one `task_name` share a workload, which takes 5 kB."""
        ranges = stored.ranges_text(trial.ranges)
        workload = ms.database.Workload(stand_in(task_name or f"{trial.kernel}, {ranges}"))
        if (line := json.dumps(workload.as_json())) not in self._lines[stored.WORKLOADS]:
            self._append(stored.WORKLOADS, line)
        notes = {
            "version": str(stored.VERSION),
            "architecture": self._folder.name,
            "kernel": trial.kernel,
            "ranges": ranges,
            "config": trial.config,
        }
        schedule = s_tir.Schedule(workload.mod)
        root = schedule.get_sblock("root")
        for name, text in (notes | ({"error": trial.error} if trial.error else {})).items():
            schedule.annotate(root, stored.ANNOTATION + name, text)
        seconds = list(trial.seconds or [stored.FAILED])
        record = ms.database.TuningRecord(schedule.trace, workload, seconds, self._target, [])
        self._append(
            stored.RECORDS, json.dumps([self._lines[stored.WORKLOADS].index(line), record.as_json()])
        )
        self.trials.append(trial)
