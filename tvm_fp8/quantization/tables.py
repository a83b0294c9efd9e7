"""A report as text: a summary that fits on a screen, and the full table."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.console import Group
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from .quality import sentences

if TYPE_CHECKING:
    from .report import Layer, Report

_MOST_ROWS, _MOST_NOTES, _MOST_OUTPUTS = 10, 5, 3  # of a summary


def listed(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _grouped(layers: Iterable["Layer"]) -> list[list["Layer"]]:
    """Layers repeat if they differ only in the numbers of their names. The most sensitive come first."""
    groups = collections.defaultdict(list)
    for layer in sorted(layers, key=lambda layer: -(layer.sensitivity or 0)):
        groups[tuple(re.split(r"\d+", layer.name)), layer.shape, layer.note].append(layer)
    return list(groups.values())


def _pattern(group: Sequence["Layer"]) -> str:
    """Their name, with a star for each number that varies, as `exclude` would take it."""
    parts = zip(*(re.split(r"(\d+)", layer.name) for layer in group), strict=True)
    return "".join(part[0] if len(set(part)) == 1 else "*" for part in parts)


def _numbers(group: Sequence["Layer"]) -> dict[str, str]:
    """The bytes are the group's sum. The error and the sensitivity are its worst."""
    saved = sum(layer.bytes_before - layer.bytes_after for layer in group)
    errors = [layer.error for layer in group if layer.error is not None]
    sensitivities = [layer.sensitivity for layer in group if layer.sensitivity is not None]
    return {
        "N x K": " x ".join(map(str, group[0].shape or ())),
        "Saved": _size(saved) if group[0].quantized else "",
        "Error": f"{max(errors):.2%}" if errors else "",
        "Sensitivity": f"{max(sensitivities):.1e}" if sensitivities else "",
    }


def _size(count: int) -> str:
    """A layer whose wide weight must stay costs bytes."""
    return "-" * (count < 0) + decimal(abs(count))


def _table(rows: Sequence[dict[str, str]]) -> Table:
    """It has no column that would be empty."""
    titles = [title for title in (rows[0] if rows else ()) if any(row[title] for row in rows)]
    columns = (
        Column(title, overflow="fold")
        if title in ("Matmul", "Done, or why not")
        else Column(title, justify="right", no_wrap=True)
        for title in titles
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(row[title]) for title in titles))
    return table


def _totals(report: "Report") -> str:
    done = sum(layer.quantized for layer in report.layers)
    return f"{done} of {len(report.layers)} matmuls quantized, {_size(report.bytes_saved)} saved"


def _notes(layers: Sequence["Layer"]) -> list[str]:
    """What was done, or why not, with the layers that it holds for. Where all are alike, none is named."""
    by_note = collections.defaultdict(list)
    for layer in sorted(layers, key=lambda layer: not layer.quantized):
        by_note[layer.quantized, layer.note].append(layer)
    is_uniform, lines = sum(quantized for quantized, _ in by_note) == 1, []
    for (quantized, note), alike in by_note.items():
        names = f" ({listed([_pattern(group) for group in _grouped(alike)], 2)})"
        verb = "quantized" if quantized else "left wide"
        lines.append(f"{len(alike)} {verb}{'' if quantized and is_uniform else names}: {note}")
    more = len(lines) - _MOST_NOTES
    return lines[:_MOST_NOTES] + [f"The full report has {more} more such lines."] * (more > 0)


def _attention(report: "Report", is_grouped: bool) -> list[str]:
    if not is_grouped:
        return [f"Attention in {name}: {note}" for name, note in report.attention.items()]
    counts = collections.Counter(report.attention.values()).most_common(_MOST_NOTES)
    return [f"{count} attention{'s' * (count > 1)} {note}" for note, count in counts]


def _other_weights(report: "Report", is_grouped: bool) -> list[str]:
    """Lines on the weights that no layer of the report holds. The largest come first."""
    sizes = collections.Counter[str]()
    for name, size in report.other_weights.items():
        sizes[re.sub(r"(?<=\.)\d+(?=\.)", "*", name) if is_grouped else name] += size
    if not is_grouped:
        return [
            f"Left wide, as no matmul's weight: {name}, {_size(size)}" for name, size in sizes.most_common()
        ]
    names = listed([name for name, _ in sizes.most_common()], 2)
    return [f"Other weights, left wide: {_size(sizes.total())} ({names})"] if sizes else []


def _activations(report: "Report") -> list[str]:
    return [f"On a GPU, activations are {report.dtype}, {report.dtype_reason}."] if report.dtype else []


def summary(report: "Report") -> Group:
    groups = _grouped(layer for layer in report.layers if layer.quantized)
    rows = [{"Matmul": _pattern(each), "Count": str(len(each)), **_numbers(each)} for each in groups]
    hidden = sum(map(len, groups[_MOST_ROWS:]))
    lines = [f"The full report has {hidden} more."] * bool(hidden)
    lines += ["", _totals(report), *_notes(report.layers), *_other_weights(report, True)]
    lines += [*_attention(report, True), *_activations(report)]
    lines += ["", *sentences(report.quality, _MOST_OUTPUTS)] if report.quality else []
    return Group(_table(rows[:_MOST_ROWS]), Text("\n".join(lines)))


def full_table(report: "Report") -> Group:
    ranked = sorted(report.layers, key=lambda layer: -(layer.sensitivity or 0))
    rows = [{"Matmul": layer.name, **_numbers([layer]), "Done, or why not": layer.note} for layer in ranked]
    lines = [
        "",
        _totals(report),
        *_other_weights(report, False),
        *_attention(report, False),
        *_activations(report),
    ]
    return Group(_table(rows), Text("\n".join([*lines, *sentences(report.quality)])))
