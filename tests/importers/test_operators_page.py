import runpy
from pathlib import Path


def test_the_page_of_operators_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "list_operators.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python scripts/list_operators.py"
