import inspect
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import typer
from support import python

import tvm_fp8 as fp8
from tvm_fp8.cli import app
from tvm_fp8.intrinsics.by_path import Intrinsics
from tvm_fp8.model.model import Model
from tvm_fp8.quantization.report import Layer, Report
from tvm_fp8.schedules.core.selection import Choice
from tvm_fp8.tuning.tuner import Result

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_the_schedules_and_runs_outside_the_checkout(tmp_path, monkeypatch):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "build"))
    subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, source], check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    monkeypatch.chdir(tmp_path / "site")
    assert len(list(Path("tvm_fp8/schedules/tuned").glob("*/cuda-sm_90a/*.json"))) == 2
    code = """
import numpy as np, tvm_fp8 as fp8, tvm_fp8.schedules.gemm.cpu.heuristics as schedule
x = np.ones((1, 8), np.float32)
print(schedule.__file__, round(fp8.linear(x, fp8.quantize(x))[0, 0]))
"""
    expected = f"{tmp_path}/site/tvm_fp8/schedules/gemm/cpu/heuristics.py 8\n"
    assert python(code, without=["torch"]).stdout == expected


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(plain))


def members(cls):
    own = [*vars(cls), *getattr(cls, "__dataclass_fields__", ())]
    return " ".join(sorted({name for name in own if not name.startswith("_")}))


def public_interface():
    for module in (fp8, fp8.torch):
        for name in module.__all__:
            is_tvms = name == "TuningRule"  # whose decorator hides the class
            yield f"{module.__name__}.{name}{'()' if is_tvms else signature(getattr(module, name))}"
    for cls in (
        fp8.Format,
        fp8.QuantizedTensor,
        fp8.Recipe,
        Choice,
        Intrinsics,
        Layer,
        Model,
        Report,
        Result,
    ):
        yield f"{cls.__name__}: {members(cls)}"
    for name, command in typer.main.get_command(app).commands.items():
        yield " ".join(["tvm-fp8", name, *(flag for each in command.params for flag in each.opts)])


def test_the_public_interface_is_the_one_on_record():
    assert list(public_interface()) == (ROOT / "tests/public_interface.txt").read_text().splitlines()


def test_the_whole_public_interface_is_in_the_manual():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    names = re.findall(r"(?<![\w=\'-])(?:--)?[A-Za-z][\w-]*", "\n".join(public_interface()))
    known = set(re.findall(r"(?:--)?[A-Za-z][\w-]*", manual)) | {
        "Choice",
        "Intrinsics",
        "Layer",
        "Report",
        "Result",
    }
    assert [name for name in names if name not in known] == []
