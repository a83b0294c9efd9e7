"""Reading records, and what `linear`, `compile` and models make of them."""

import codecs
import functools
import itertools
import re
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import HOPPER, assert_linear, encoding, python, relax_module, run_relax, variable
from tvm import relax

import tvm_fp8 as fp8
from tvm_fp8.bench.grids import LLAMA_3_8B, QWEN_2_5_7B
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import Linear
from tvm_fp8.schedules.core import records
from tvm_fp8.schedules.core.records import Pick, Records, winner
from tvm_fp8.schedules.core.trials import RECORDS, WORKLOADS, Trial, read_trials
from tvm_fp8.tuning.database import Database
from tvm_fp8.tuning.tasks import kernels_in

CPU = resolve_target("llvm")
VERSION_1 = Path(__file__).with_name("records_version_1")
LAYER = Linear(48, 64, encoding(), encoding(), None, "float32")
TWO, THREE = "cpu_dots tokens=2 rows=3", "cpu_dots tokens=1 rows=3"


def store(folder, config, rows=(5, 9), kernel=LAYER, target=CPU, seconds=1.0):
    """Made-up times, in which the default takes 2."""
    with Database(folder, target) as database:
        database.add(Trial(kernel.key, (rows,), "default", (2.0,)))
        database.add(Trial(kernel.key, (rows,), config, (seconds,)))
    return folder


def operands(m):
    return fp8.quantize(torch.randn(m, 64)), fp8.quantize(torch.randn(48, 64))


def schedule(m, folder):
    return fp8.explain(fp8.linear, *operands(m), records=folder)[0].schedule


def test_linear_runs_a_record_for_its_rows_alone(tmp_path):
    with Database(store(tmp_path, TWO), CPU) as database:
        assert len(database.trials) == 2
    for m in (4, 5, 9, 10):
        x, w = operands(m)
        for _ in range(2):
            assert_linear(fp8.linear(x, w, records=tmp_path), x, w)
        assert schedule(m, tmp_path) == ("cpu_dots 2x3, tuned" if 5 <= m <= 9 else schedule(m, None))


def test_a_users_records_come_before_the_shipped_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "SHIPPED", store(tmp_path / "shipped", THREE, rows=(2, 16)))
    mine = store(store(tmp_path / "mine", TWO), TWO, rows=(12, 12), seconds=3.0)
    found = [schedule(m, mine) for m in (4, 5, 12, 16)]
    assert found[:2] == ["cpu_dots 1x3, tuned", "cpu_dots 2x3, tuned"] and found[3] == found[0]
    assert "tuned" not in found[2] and schedule(5, None) == found[0]


def shipped_layer(pick):
    n, k = map(int, re.findall(r" [nk]=(\d+)", pick.kernel))
    return Linear(n, k, encoding(), encoding(), None, "bfloat16")


def test_shipped_records_name_configs_that_exist_and_suit_one_count_of_sms(monkeypatch):
    target = resolve_target(HOPPER)
    monkeypatch.setattr(records, "sm_count", lambda: 132)
    picks = Records.open(None, target).picks
    assert picks and all(pick.kernel == shipped_layer(pick).key for pick in picks)
    folder = records.shipped_folder(target)
    assert read_trials(folder, target) == read_trials(folder, target, is_shipped=True)
    assert len({pick.kernel for pick in picks}) == len(LLAMA_3_8B + QWEN_2_5_7B)
    for pick in (each for each in picks if each.config != "default"):
        assert pick.config in {each.config for each in shipped_layer(pick).candidates(target)}
    monkeypatch.setattr(records, "sm_count", lambda: 114)
    assert not Records.open(None, target).picks


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [*LLAMA_3_8B, *QWEN_2_5_7B], ids=str)
def test_shipped_records_are_used_and_right(layer):
    w = fp8.quantize(torch.randn(layer, device="cuda"))
    for pick in Records.open(None, resolve_target("cuda")).picks:
        for m in pick.ranges[0] if pick.kernel.startswith("linear n={} k={} ".format(*layer)) else ():
            x = fp8.quantize(torch.randn(m, layer[1], device="cuda"))
            (choice,) = fp8.explain(fp8.linear, x, w, out_dtype="bfloat16")
            assert ("tuned" in choice.schedule) == (pick.config != "default")
            assert_linear(fp8.linear(x, w, out_dtype="bfloat16"), x, w)


@pytest.mark.parametrize("target", ["llvm", HOPPER], ids=["cpu", "hopper"])
def test_relax_layers_use_records(target, tmp_path):
    weight = relax.const(np.random.default_rng(0).standard_normal((64, 48), np.float32))
    plain = relax_module([variable("x", (7, 64))], lambda x: relax.op.matmul(x, weight))
    mod, resolved = fp8.quantize_module(plain, fp8.Recipe())[0], resolve_target(target)
    ((kernel, m),) = [each for each in kernels_in(mod, resolved, None) if "linear" in each[0].key]
    store(tmp_path, kernel.candidates(resolved)[1].config, kernel=kernel, target=resolved)
    tuned = fp8.compile(mod, target, records=tmp_path)
    assert m == (7,) and sum("tuned" in choice.schedule for choice in fp8.explain(tuned)) == 1
    if target == "llvm":
        x = np.random.default_rng(1).standard_normal((7, 64), np.float32)
        got, expected = (run_relax(each, target, x) for each in (tuned, fp8.compile(mod, target)))
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_a_model_uses_records_even_once_it_is_cached(tmp_path):
    module, x = torch.nn.Linear(64, 48), torch.randn(7, 64)
    model = fp8.compile_model(module, target="llvm", example_inputs=x, progress=False)
    model.save(tmp_path / "model")
    (kernel,) = [each for each, _ in kernels_in(model._program.graph, CPU, None) if "linear" in each.key]
    tuned = fp8.load_model(tmp_path / "model", "llvm", records=store(tmp_path / "work", TWO, kernel=kernel))
    assert ("5 <= M <= 9", "cpu_dots 2x3, tuned") in [(c.rows, c.schedule) for c in fp8.explain(tuned)]
    torch.testing.assert_close(tuned(x), model(x))


def test_version_1_opens_whole_with_no_xgboost():
    code = (
        "import sys, tvm_fp8 as fp8, tvm_fp8.schedules.core.records as r\n"
        "from tvm_fp8.lowering.targets import resolve_target\n"
        "print(r.Records.open(sys.argv[1], resolve_target({'kind': 'llvm', 'mcpu': 'skylake-avx512'})).picks)"
    )
    target = resolve_target({"kind": "llvm", "mcpu": "skylake-avx512"})
    kernel = Linear(1024, 1024, encoding(), encoding(), None, "float32")
    trials, opened = read_trials(VERSION_1, target), Records.open(VERSION_1, target)
    assert len(trials) == (VERSION_1 / "llvm-skylake-avx512" / RECORDS).read_text().count("\n")
    assert {trial.config for trial in trials} <= {"default", *(v.config for v in kernel.candidates(target))}
    assert opened.variants(kernel, target)[0].schedule.endswith("tuned")
    assert python(code, VERSION_1, without=["xgboost", "torch"]).stdout == f"{opened.picks}\n"


@pytest.mark.parametrize(
    ("trials", "expected"),
    [
        ([("a", (1, 1)), ("b", (0.8, 1.5))], "a"),
        ([("a", (0.1, 2.1))], "default"),  # slower at one M
        ([("a", (1.99, 1.99))], "default"),  # within the noise
        ([("a", (1, 1)), ("b", (1.5, 1.5)), ("a", (1.8, 1.8))], "b"),  # a lucky first time
        ([("a", (1, 1)), ("a", ())], "default"),  # it failed once
    ],
)
def test_the_winner(trials, expected):
    trials = [("default", (2, 2)), *((config, tuple(map(float, each))) for config, each in trials)]
    assert winner([Trial("k", ((1, 2),), *each) for each in trials]) == expected


a_range = st.builds(lambda low, more: (low, low + more), st.integers(1, 8), st.integers(0, 4))


@given(st.lists(st.tuples(st.tuples(a_range, a_range), st.sampled_from(["a", "b", "default"]))))
def test_each_pair_of_sizes_gets_the_first_pick_that_holds_it(drawn):
    op = types.SimpleNamespace(key="k", sizes=("M", "batch"))
    disjoint = Records(tuple(Pick("k", *each) for each in drawn)).ranges(op)

    def configs_at(sizes, picks):
        return [c for ranges, c in picks if all(a <= n <= b for n, (a, b) in zip(sizes, ranges, strict=True))]

    for sizes in itertools.product(range(1, 14), repeat=2):
        assert configs_at(sizes, disjoint) == [c for c in configs_at(sizes, drawn)[:1] if c != "default"]


@pytest.mark.parametrize(
    "resave",
    [lambda text: codecs.BOM_UTF8 + text, lambda text: text.replace(b"\n", b"\r\n"), bytes.strip],
    ids=["byte-order mark", "CRLF", "no last newline"],
)
def test_records_that_an_editor_saved_are_read_and_added_to(resave, tmp_path):
    folder = store(tmp_path / "記録 é", TWO)
    for path in folder.glob("*/*.json"):
        path.write_bytes(resave(path.read_bytes()))
    assert len(read_trials(store(folder, THREE, rows=(1, 1)), CPU)) == 4
    assert Records.open(folder, CPU).ranges(LAYER) == [(((1, 1),), THREE), (((5, 9),), TWO)]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (RECORDS, lambda text: text[:-40], "record 2 of .* is damaged"),
        (RECORDS, lambda text: b"{}\n" + text, "record 1 of .* is damaged"),
        (RECORDS, lambda text: text.replace(b"[1.0]", b"[NaN]"), "record 2 of .* is damaged"),
        (RECORDS, lambda text: text.replace(b"[1.0]", b"[true]"), "record 2 of .* is damaged"),
        (RECORDS, lambda text: text.replace(b"fp8.config", b"fp8.confg"), "record 1 of .* is damaged"),
        (RECORDS, lambda text: text.replace(b"5-9", b"0-9"), "record 1 of .* is damaged"),
        (RECORDS, lambda text: text.replace(b"5-9", b"9-5"), "record 1 of .* is damaged"),
        (RECORDS, lambda text: text.decode().encode("utf-16"), "not UTF-8"),
        (RECORDS, lambda text: text.replace(b"tvm_fp8.", b"other."), "not written by tvm_fp8"),
        (RECORDS, lambda text: text.replace(b'\\"2\\"', b'\\"3\\"'), "format version 3: upgrade"),
        (RECORDS, lambda text: text.replace(b'\\"llvm-', b'\\"cuda-'), "was measured on cuda-"),
        (WORKLOADS, lambda text: text[:100], "damaged or missing"),
        (WORKLOADS, lambda text: b"", "damaged or missing"),
    ],
)
def test_a_damaged_or_foreign_database_is_named_and_left_alone(name, damage, message, tmp_path):
    (path,) = store(tmp_path, TWO).glob(f"*/{name}")
    path.write_bytes(damage(path.read_bytes()))
    before = {each: each.read_bytes() for each in tmp_path.glob("*/*")}
    call = functools.partial(fp8.linear, *operands(5))
    uses = [lambda: fp8.tune(call, "llvm", tmp_path), lambda: call(records=tmp_path)]
    for use in uses[: 1 + (name == RECORDS)]:
        with pytest.raises(ValueError, match=message) as caught:
            use()
        assert str(path) in str(caught.value)
    assert {each: each.read_bytes() for each in tmp_path.glob("*/*")} == before


def test_records_that_do_not_apply_say_so(tmp_path):
    with pytest.raises(NotADirectoryError, match="missing is not a folder"):
        schedule(5, tmp_path / "missing")
    with pytest.warns(UserWarning, match="holds no tuning records for llvm-"):
        assert "tuned" not in schedule(5, store(tmp_path / "gpu", TWO, target=resolve_target(HOPPER)))
    with pytest.warns(UserWarning, match="cannot use its record 'cpu_dots tokens=0"):
        assert "tuned" not in schedule(5, store(tmp_path / "edited", "cpu_dots tokens=0 rows=3"))
    shutil.copy(next(tmp_path.glob(f"edited/*/{RECORDS}")), tmp_path)
    with pytest.raises(ValueError, match="another tool's database"):
        schedule(5, tmp_path)
