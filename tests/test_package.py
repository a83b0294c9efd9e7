import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import python

import tvm_fp8 as fp8

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_the_schedules_and_runs_outside_the_checkout(tmp_path, monkeypatch):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "build"))
    subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, source], check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    monkeypatch.chdir(tmp_path / "site")
    assert len(list(Path("tvm_fp8/schedules/tuned").glob("*/cuda-sm_90a/*.json"))) == 2
    code = """
import numpy as np, tvm_fp8 as fp8, tvm_fp8.schedules.cpu_linear as schedule
x = np.ones((1, 8), np.float32)
print(schedule.__file__, round(fp8.linear(x, fp8.quantize(x))[0, 0]))
"""
    expected = f"{tmp_path}/site/tvm_fp8/schedules/cpu_linear.py 8\n"
    assert python(code, without=["torch"]).stdout == expected


@pytest.mark.parametrize("page", ["README.md", "docs/interface.md", "docs/kernels.md", "docs/tuning.md"])
def test_the_examples_in_the_manual_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    offline = [example for example in examples if "compile_model(" not in example]
    result = python("\n".join(offline), without=["torch"])
    assert offline and result.returncode == 0, result.stderr


def test_every_public_name_is_in_the_manual():
    manual = (ROOT / "docs/interface.md").read_text()
    assert [name for name in fp8.__all__ if f"`{name}" not in manual] == []
