"""Reads the trials in a MetaSchedule database of ours as plain JSON, which outlasts TVM's releases."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from tvm.target import Target

from ...lowering.targets import describe
from ...support.files import read_utf8
from .old_keys import migrated
from .tensors import MAX_EXTENT
from .variant import Ranges

VERSION = 2
RECORDS, WORKLOADS = "database_tuning_record.json", "database_workload.json"
ANNOTATION = "tvm_fp8."
DEFAULT = "default"
FAILED = 1e10  # seconds, as MetaSchedule marks a trial with no result


@dataclasses.dataclass(frozen=True)
class Trial:
    kernel: str  # its operator's key
    ranges: Ranges
    config: str
    seconds: tuple[float, ...]  # for each set of sizes that was timed, and none if it failed
    error: str = ""


def architecture(target: Target) -> str:
    """The name of its folder, such as "cuda-sm_90a"."""
    return re.sub(r"[^\w-]", "-", describe(target))


def read_lines(path: Path) -> list[str]:
    return [line for line in read_utf8(path).split("\n") if line.strip()] if path.exists() else []


def ranges_text(ranges: Ranges) -> str:
    return " ".join(f"{low}-{high}" for low, high in ranges)


def _read_ranges(text: str) -> Ranges:
    ranges = tuple((int(low), int(high)) for low, high in (each.split("-") for each in text.split(" ")))
    if not all(low <= high <= MAX_EXTENT for low, high in ranges):
        raise ValueError
    return ranges


def _notes(steps: list[Any]) -> dict[str, str]:
    return {
        attributes[0].removeprefix(ANNOTATION): inputs[1][1:-1]  # a trace puts quotes around a string
        for kind, inputs, attributes, _ in steps
        if kind == "Annotate" and attributes[0].startswith(ANNOTATION) and isinstance(inputs[1], str)
    }


def _check(line: str, folder: str) -> None:
    from .trial_schema import NOTES, RECORD

    _, ((steps, _), *_) = RECORD.validate_json(line)
    notes = _notes(steps)
    if "version" not in notes:
        raise NotImplementedError("was not written by tvm_fp8's tuner")
    if not 1 <= int(notes["version"]) <= VERSION:
        raise NotImplementedError(f"has the format version {notes['version']}: upgrade tvm_fp8")
    if NOTES.validate_python(notes).architecture != folder:
        raise NotImplementedError(f"was measured on {notes['architecture']}, and belongs in that folder")


def _parse(line: str) -> Trial:
    _, ((steps, _), seconds, *_) = json.loads(line)
    notes = _notes(steps)
    if int(notes["version"]) == 1:
        kernel, ranges = migrated(notes["kernel"], *_read_ranges(notes["rows"]))
    else:
        kernel, ranges = notes["kernel"], _read_ranges(notes["ranges"])
    times = () if FAILED in seconds else tuple(seconds)
    return Trial(kernel, ranges, notes["config"], times, notes.get("error", ""))


def read_trials(folder: Path, target: Target, is_shipped: bool = False) -> list[Trial]:
    """The trials of the target's architecture, oldest first.

    A test validates the shipped records, which spares every process the import of pydantic.
    """
    if (folder / RECORDS).exists():
        raise ValueError(
            f"{folder / RECORDS} is another tool's database, or is one level too high: tvm_fp8 keeps "
            f"each architecture's in a folder of its own, such as {folder / architecture(target)}"
        )
    path, trials = folder / architecture(target) / RECORDS, []
    for number, line in enumerate(read_lines(path), start=1):
        try:
            if not is_shipped:
                _check(line, path.parent.name)
            trials.append(_parse(line))
        except NotImplementedError as reason:
            raise ValueError(f"record {number} of {path} {reason}") from None
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ValueError(
                f"record {number} of {path} is damaged: delete that line, or the folder"
            ) from error
    return trials
