import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import run_tir
from tvm import te

import tvm_fp8 as fp8
from tvm_fp8.cli.info import info
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.runtime import cache
from tvm_fp8.runtime.cache import load_or_build


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_FP8_CACHE_DIR", str(tmp_path / "a $(cache) 'here'"))
    return tmp_path / "a $(cache) 'here'"


def builds_needed(target="llvm", description="double"):
    """Gets a doubling kernel through the cache, checks it, and says whether it had to be built."""
    builds = []

    def build():
        x = te.placeholder((2,))
        builds.append(fp8.compile([x, te.compute((2,), lambda i: x[i] * 2)], target))
        return builds[-1]

    kernel = load_or_build(description, resolve_target(target), build)["main"]
    assert run_tir(kernel, target, [np.array([1, 2], np.float32)], (2,), "float32").tolist() == [2, 4]
    return len(builds)


def test_a_kernel_is_built_once(folder, target):
    assert [builds_needed(target), builds_needed(target), builds_needed(target, "another")] == [1, 0, 1]
    assert [path.suffix for path in folder.iterdir()] == [".so", ".so"]


@pytest.mark.parametrize(
    "damage", [lambda content: content[:5000], lambda content: b"", lambda c: c[:99] + b"?" + c[100:]]
)
def test_a_damaged_library_is_built_again(folder, damage):
    builds_needed()
    (library,) = folder.iterdir()
    library.write_bytes(damage(library.read_bytes()))
    assert [builds_needed(), builds_needed()] == [1, 0]


def test_a_cache_that_cannot_be_written_warns_and_still_works(folder):
    folder.write_text("a file in the way")
    with pytest.warns(RuntimeWarning, match="TVM_FP8_CACHE_DIR"):
        assert builds_needed() == 1


def test_a_library_is_loaded_once(folder):
    builds_needed()
    first, second = (load_or_build("double", resolve_target("llvm"), pytest.fail) for _ in range(2))
    assert first.same_as(second)


def test_an_edit_to_any_source_file_retires_the_cached_kernels(folder, tmp_path, monkeypatch):
    for name in ("tvm_fp8", "schedules"):
        source, caches = Path(__file__).parents[2] / name, shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, tmp_path / name, symlinks=True, ignore=caches)
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "tvm_fp8/runtime/cache.py"))
    monkeypatch.setattr(cache, "_compiler_fingerprint", cache._compiler_fingerprint.__wrapped__)
    sources, fingerprints = sorted(tmp_path.rglob("*.py"), key=lambda path: len(path.parts)), set()
    for source in sources:
        source.write_text(source.read_text() + "\n")
        fingerprints.add(cache._compiler_fingerprint())
    assert len(fingerprints) == len(sources) > 100

    assert [builds_needed(), builds_needed()] == [1, 0]
    sources[-1].write_text("")
    assert builds_needed() == 1


def test_a_full_cache_drops_what_was_used_least_recently(folder, monkeypatch):
    for description in "abc":
        builds_needed(description=description)
    size = max(path.stat().st_size for path in folder.iterdir())
    (folder / "mine.so").write_bytes(bytes(10 * size))
    monkeypatch.setattr(cache, "limit_in_bytes", lambda: 3 * size)
    assert [builds_needed(description=each) for each in "adacdb"] == [0, 1, 0, 0, 0, 1]
    assert len(list(folder.iterdir())) == 4 and (folder / "mine.so").exists()


def test_a_cache_with_no_room_still_gives_kernels(folder, monkeypatch):
    monkeypatch.setenv("TVM_FP8_CACHE_MB", "0")
    assert [builds_needed(), builds_needed()] == [1, 1] and not list(folder.iterdir())


@pytest.mark.parametrize("limit", ["-1", "2GB", "1.5"])
def test_a_limit_that_is_no_whole_number_is_refused(folder, monkeypatch, limit):
    monkeypatch.setenv("TVM_FP8_CACHE_MB", limit)
    with pytest.raises(ValueError, match=f"TVM_FP8_CACHE_MB must be .* not '{limit}'"):
        load_or_build("double", resolve_target("llvm"), pytest.fail)


@pytest.mark.filterwarnings("error")
def test_a_library_that_is_dropped_just_before_it_is_loaded_is_built_again(folder, monkeypatch):
    builds_needed(description="dropped")
    monkeypatch.setattr(cache, "note_use", Path.unlink)
    assert builds_needed(description="dropped") == 1


def test_info_gives_the_size_of_the_cache(folder, monkeypatch, capsys):
    monkeypatch.setenv("TVM_FP8_CACHE_MB", "7")
    folder.mkdir()
    (folder / f"{'0' * 40}.so").write_bytes(bytes(1_500_000))
    info(as_json=True)
    assert json.loads(capsys.readouterr().out)["kernel_cache"]["detail"] == f"{folder}, 1.5 MB of at most 7"
