"""Runs every fenced example of the manual, page by page, and follows its links."""

import contextlib
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import python
from tiny_models import saved_with_tokenizer

from tvm_fp8.tuning.workers import count_servers, parse_tracker

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    str(page.relative_to(ROOT)) for where in ("", "docs/", "tutorials/") for page in ROOT.glob(f"{where}*.md")
)
# A folder of that name comes before the Hub's model.
STAND_INS = {"distilbert/distilgpt2": "gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct": "square"}
COMMANDS = {"tvm-fp8": "tvm_fp8", "pre-commit": "pre_commit"}
RUN = """
def run_command(module, args):
    import runpy, sys
    sys.argv[1:] = args
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as stop:
        assert not stop.code, stop.code
"""
# Each has a test of its own below.
SPECIAL = "python3 -m venv", "python -m tvm.exec.rpc_tracker"


def examples(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def special(start):
    return [text for page in PAGES for _, text in examples(page) if text.startswith(start)]


def as_python(language, text):
    """A command runs in the page's own process, which saves importing torch again."""
    if language == "python":
        return text
    assert language == "sh"
    commands = (shlex.split(line, comments=True) for line in text.splitlines())
    return "".join(
        f"run_command({COMMANDS[Path(program).name]!r}, {args!r})\n" for program, *args in commands
    )


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_the_examples_run_in_order(page, tmp_path, monkeypatch):
    code = "\n".join(as_python(*example) for example in examples(page) if not example[1].startswith(SPECIAL))
    for name, architecture in STAND_INS.items():
        if name in code:
            saved_with_tokenizer(architecture, tmp_path / name, vocab_size=8000, depth=1)
    monkeypatch.setenv("TVM_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "-q"], check=True)
    Path("examples.py").write_text(RUN + code)  # TVMScript reads its source from a file
    uses_torch = any(name in code for name in [*STAND_INS, "import transformers", "import torch"])
    result = python("import runpy; runpy.run_path('examples.py')", without=[] if uses_torch else ["torch"])
    assert result.returncode == 0, result.stderr


def test_the_readmes_two_commands_set_up_a_clone(tmp_path, monkeypatch):
    demo, tests = special(SPECIAL[0])
    assert tests.strip() in (ROOT / ".ci/run").read_text()  # which is what runs this
    clone = shutil.copytree(ROOT, tmp_path / "clone", symlinks=True, ignore=shutil.ignore_patterns(".*"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    result = subprocess.run(demo, shell=True, cwd=clone, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    for expected in (
        "4 of 6 matmuls quantized",
        "12.6 MB",
        "Four bits",
        "An FP8 cache",
        "Speedup",
        "Schedule",
    ):
        assert expected in result.stdout
    assert not list(clone.glob(".venv/lib/*/site-packages/torch"))


def test_the_tracker_and_its_server_start():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (text,) = special(SPECIAL[1])
    text = text.replace("--port 9190", "--port 9190 --port-end 65535").replace("9190", str(port))
    lines = (shlex.split(line, comments=True) for line in text.splitlines())
    processes, deadline = [], time.monotonic() + 60
    try:
        for line in lines:
            processes.append(psutil.Popen([sys.executable, *line[1:]], stderr=subprocess.DEVNULL))
        while time.monotonic() < deadline:
            with contextlib.suppress(ConnectionError):
                assert count_servers(parse_tracker(f"127.0.0.1:{port}/h100")) == 1
                return
            time.sleep(0.2)
        pytest.fail("no server came to the tracker")
    finally:
        for process in processes:
            for each in (*process.children(recursive=True), process):
                each.kill()
            process.wait()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    pages = [*(ROOT / page for page in PAGES), *ROOT.glob("tutorials/*.ipynb")]
    links = [
        (page, *link)
        for page in pages
        for link in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text())
    ]
    assert len(links) > 50
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)


def test_the_hooks_are_valid():
    command = [sys.executable, "-m", "pre_commit", "validate-config", ROOT / ".pre-commit-config.yaml"]
    assert subprocess.run(command, check=False).returncode == 0
