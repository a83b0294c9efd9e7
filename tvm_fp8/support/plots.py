"""What every plot shares. matplotlib is imported only once one is drawn."""

import io
from pathlib import Path
from typing import Any

from .extras import require_extra
from .files import write_atomically

_SUFFIXES = ".png", ".svg", ".pdf"


def check_plot_path(path: Path, coming: Path | None = None, name: str = "--plot") -> None:
    """`coming` is a folder that will exist by the time that the plot is saved."""
    require_extra("a plot", "plot", "matplotlib")
    if path.suffix.lower() not in _SUFFIXES or not (path.parent.is_dir() or path.parent == coming):
        raise ValueError(f"{name} takes a {', '.join(_SUFFIXES)} file in a folder that exists, not {path}")


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: Any, path: Path) -> None:
    figure.savefig(picture := io.BytesIO(), format=path.suffix[1:])
    write_atomically(path, picture.getvalue())
