"""A save is killed before each of its changes to the disk in turn. A whole model must be left."""

import concurrent.futures
import dataclasses
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from tiny_models import saved_with_tokenizer

import tvm_fp8 as fp8
from tvm_fp8.model import saved
from tvm_fp8.support.files import write_atomically, written_on_exit

FIXTURES = Path(__file__).parents[1] / "model"
# The child of a fork makes no use of its parent's threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def is_killed(save, changes):
    """Runs `save` in a child, which SIGKILL ends once it has made so many changes."""

    def count(event, args, seen=itertools.count()):  # noqa: B008
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.remove", "os.chmod")) and next(seen) == changes:
            os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(60)
            sys.addaudithook(count)
            save()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def programs():
    return [
        dataclasses.replace(saved.load(FIXTURES / f"saved_version_{number}"), tokenizer=f"number {number}")
        for number in (1, 2)
    ]


def which(folder, programs):
    """Loading checks the checksums."""
    found = saved.load(folder)
    (index,) = [index for index, each in enumerate(programs) if each.report == found.report]
    assert found.tokenizer in (programs[index].tokenizer, None)
    for name, weight in programs[index].weights.items():
        np.testing.assert_array_equal(
            *(each.numpy().view(np.uint8) for each in (found.weights[name], weight))
        )
    return index


def test_a_killed_save_leaves_one_model_or_the_other(programs, tmp_path):
    (old, new), outcomes = programs, []
    saved.save(new, tmp_path / "clean")
    for changes in itertools.count():
        saved.save(old, folder := tmp_path / str(changes))
        if not is_killed(lambda: saved.save(new, folder), changes):
            break
        outcomes.append(which(folder, programs))
        assert programs[outcomes[-1]].tokenizer.encode() in contents(folder).values()
        saved.save(new, folder)
        assert contents(folder) == contents(tmp_path / "clean")
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_a_killed_first_save_can_be_repeated(programs, tmp_path):
    for changes in itertools.count():
        folder = tmp_path / str(changes)
        if not is_killed(lambda: saved.save(programs[1], folder), changes):  # noqa: B023
            break
        saved.save(programs[1], folder)
        assert which(folder, programs) == 1 and len(contents(folder)) == 4
    assert changes > 5


def test_saves_that_meet_in_one_folder_leave_a_whole_model(programs, tmp_path):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for _ in range(10):
            errors = [each.exception() for each in [pool.submit(saved.save, p, tmp_path) for p in programs]]
            assert errors[which(tmp_path, programs)] is None
            assert all("another save is writing" in str(error) for error in filter(None, errors))


@pytest.mark.slow
def test_a_killed_checkpoint_leaves_one_output_or_the_other(tmp_path):
    source, versions = saved_with_tokenizer("square", tmp_path / "source"), []
    for recipe in ("rowwise", "per-tensor"):
        fp8.torch.quantize_checkpoint(source, tmp_path / recipe, recipe)
        versions.append(contents(tmp_path / recipe))
    outcomes = []
    for changes in itertools.count():
        folder = shutil.copytree(tmp_path / "rowwise", tmp_path / str(changes) / "out")
        if not is_killed(lambda: fp8.torch.quantize_checkpoint(source, folder, "per-tensor"), changes):  # noqa: B023
            break
        (left,) = [folder] if folder.exists() else folder.parent.glob(".*.earlier")
        outcomes.append(versions.index(contents(left)))
        fp8.torch.quantize_checkpoint(source, folder, "per-tensor")
        assert list(folder.parent.iterdir()) == [folder] and contents(folder) == versions[1]
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_a_write_removes_the_draft_of_a_killed_one_but_not_of_a_running_one(tmp_path):
    path = tmp_path / "plot [1].svg"
    assert is_killed(lambda: write_atomically(path, b"killed"), 2) and len(contents(tmp_path)) == 1
    with written_on_exit(path, b"running"):
        write_atomically(path, b"next")
        assert sorted(contents(tmp_path).values()) == [b"next", b"running"]
    assert contents(tmp_path) == {path.name: b"running"}
