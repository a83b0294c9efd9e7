"""The `tvm-fp8` command."""

import sys

import typer

from .bench import bench
from .compile import compile_command
from .demo import demo
from .formats import formats
from .generate import chat, generate
from .info import info
from .quantize import quantize
from .tune import tune

app = typer.Typer(
    help="Exact and fast FP8 for Apache TVM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo)
app.command("compile")(compile_command)
app.command()(generate)
app.command()(chat)
app.command()(quantize)
app.command()(bench)
app.command()(tune)
app.command()(formats)
app.command()(info)


def main() -> None:
    try:
        app(prog_name="tvm-fp8")
    except (
        ValueError,
        TypeError,
        OSError,
        ImportError,
        RuntimeError,
        MemoryError,
        FloatingPointError,
    ) as error:
        sys.exit(f"error: {error}")
