"""Options and printing that the commands share."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

from ..schedules.core.selection import Choice

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
TargetName = Annotated[
    str | None,
    typer.Option(
        "--target", help="llvm, cuda, or a GPU such as cuda:1. The default is the first GPU, if any."
    ),
]


def show(*things: Any) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 240  # so that a pipe gets each row of a table on one line
    for thing in things:
        console.print(thing)


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=1))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(
        *(Column(header, overflow="fold") for header in headers), box=None, show_header=any(headers)
    )
    for row in rows:
        result.add_row(*map(str, row))
    return result


def schedule_table(choices: Sequence[Choice]) -> Table:
    """Our kernels one by one, and the other functions counted by the rule that scheduled them."""
    ours = [choice for choice in choices if choice.rows != "any size"]
    others = [choice.schedule for choice in choices if choice.rows == "any size"]
    rows = [
        (c.kernel, c.rows, c.schedule, f"{c.instruction} ({c.declined})" if c.declined else c.instruction)
        for c in ours
    ]
    rows += [(f"{others.count(rule)} other functions", "", rule, "") for rule in dict.fromkeys(others)]
    return table(("Kernel", "For", "Schedule", "Instruction"), rows)
