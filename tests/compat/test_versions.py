from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

from tvm_fp8.compat import versions


def test_stock_tvm_lets_pip_pick_an_ffi_that_crashes_it():
    (ffi,) = (each for each in map(Requirement, requires("apache-tvm")) if each.name == "apache-tvm-ffi")
    assert "0.1.15" in ffi.specifier


def test_we_refuse_it(monkeypatch):
    monkeypatch.setattr(versions, "version", {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": "0.1.15"}.get)
    with pytest.raises(ImportError, match=r"not 0\.1\.15.*pip install"):
        versions.check_versions()
