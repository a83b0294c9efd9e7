import pytest


@pytest.fixture(autouse=True)
def one_builder(monkeypatch):
    """Each process takes seconds to start."""
    monkeypatch.setenv("TVM_NUM_THREADS", "1")
