"""Every workaround has its own tests, and its own row in the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
WORKAROUNDS = sorted(path.stem for path in (ROOT / "tvm_fp8/compat").glob("[!_]*.py"))


def test_each_has_a_test_of_stock_tvm():
    for name in WORKAROUNDS:
        assert re.search(r"def test_\w*stock", (ROOT / f"tests/compat/test_{name}.py").read_text()), name


def test_the_manual_lists_them_all():
    listed = re.findall(r"^\| `compat/(\w+)\.py`", (ROOT / "docs/tvm-workarounds.md").read_text(), re.M)
    assert sorted(listed) == WORKAROUNDS
