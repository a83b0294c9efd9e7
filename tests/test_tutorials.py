import json
import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "tutorials"
NOTEBOOKS = sorted(path.name for path in FOLDER.glob("*.ipynb"))


def text_of(name):
    return (FOLDER / name).read_text(encoding="utf-8")


def outputs_of(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", [])]


def has_a_plot(notebook):
    return any("image/png" in output.get("data", {}) for output in outputs_of(notebook))


def marked(name):
    return pytest.param(name, marks=[pytest.mark.hub] if '"MODEL = ' in text_of(name) else [])


@pytest.mark.parametrize("name", [marked(name) for name in NOTEBOOKS])
def test_a_notebook_runs_and_draws_a_plot(name, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.delenv("MPLBACKEND", raising=False)  # another backend would keep plots out of the outputs
    notebook = nbformat.reads(text_of(name), as_version=4)
    nbclient.NotebookClient(notebook, timeout=600, startup_timeout=300).execute(cwd=tmp_path)
    assert has_a_plot(notebook)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_the_stored_outputs_are_of_a_whole_and_clean_run(name):
    notebook = json.loads(text_of(name))
    counts = [cell["execution_count"] for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert has_a_plot(notebook)
    for output in outputs_of(notebook):
        assert output["output_type"] != "error" and output.get("name") != "stderr"


def test_the_stored_outputs_are_small():
    assert sum(len(json.dumps(outputs_of(json.loads(text_of(name))))) for name in NOTEBOOKS) <= 130_000


def test_the_index_lists_every_notebook():
    assert re.findall(r"\((\w+\.ipynb)\)", text_of("README.md")) == NOTEBOOKS
