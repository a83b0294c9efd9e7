"""Writes docs/operators.md from the importers' tables."""

import collections
import textwrap
from collections.abc import Iterable
from pathlib import Path

import onnx

from tvm_fp8.importers.onnx.converters import TABLE
from tvm_fp8.importers.onnx.table import NEWEST_OPSET
from tvm_fp8.importers.torch.converters import CONVERTERS
from tvm_fp8.importers.torch.decompositions import FROM_TORCH, OURS
from tvm_fp8.importers.torch.walk import DTYPES

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
KINDS = {
    "elementwise": "Arithmetic, comparisons and activations",
    "reductions": "Reductions, scans and sorts",
    "shapes": "Shapes and padding",
    "indexing": "Indexing",
    "layers": "Products, convolutions and normalizations",
    "pooling": "Pooling and antialiased resizing",
    "creation": "New tensors, `item()` and assertions",
}


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(set(names)))


def paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 120, break_on_hyphens=False)


def torch_section() -> list[str]:
    by_kind = collections.defaultdict(list)
    for name, converter in CONVERTERS.items():
        by_kind[converter.__module__.rpartition(".")[2]].append(name.removeprefix("aten.").rpartition(".")[0])
    rows = [f"| {title} | {listed(by_kind.pop(kind))} |" for kind, title in KINDS.items()]
    del by_kind["experts"]  # the importer's own, which no model calls
    assert not by_kind, f"{list(by_kind)} need a title"
    rows.append(f"| Decomposed by torch, beyond its default set | {listed(FROM_TORCH)} |")
    rows.append(f"| Decomposed here | {listed(str(op).split('.')[1] for op in OURS)} |")
    return [
        "## PyTorch",
        paragraph(f"""
            These are ATen's names. Any operator that `torch.export`'s default decompositions reduce to
            them is imported too, such as `linear`, `silu`, `einsum`, `lstm` or
            `scaled_dot_product_attention`, and so is `torch.cond` if its branches give the same shapes.
            Tensors may be {listed(DTYPES)}."""),
        "\n".join(["| Kind | Operators |", "| --- | --- |", *rows]),
    ]


def onnx_section() -> list[str]:
    schemas = [each for each in onnx.defs.get_all_schemas_with_history() if not each.domain]
    by_limits = collections.defaultdict(list)
    for name, entry in sorted(TABLE.items()):
        is_cut = any(each.name == name and each.since_version < entry.since for each in schemas)
        limits = entry.limits or ("" if entry.convert else "Those of the operators that ONNX defines it by.")
        by_limits[limits].append(f"`{name}`" + f" (from opset {entry.since})" * is_cut)
    rows = [f"| {', '.join(names)} | {limits or 'None'} |" for limits, names in sorted(by_limits.items())]
    return [
        "## ONNX",
        paragraph(f"""
            These are imported in every opset up to {NEWEST_OPSET}, unless a first one is given. An
            input that is not said to be a constant may be an input of the model. [ONNX models](onnx.md)
            has the dtypes."""),
        "\n".join(["| Operators | Limits |", "| --- | --- |", *rows]),
    ]


def page() -> str:
    introduction = paragraph("""
        `compile_model` imports these operators, and refuses any other by name. [Compiled
        models](models.md#how-an-import-is-checked) says how they are tested, and where their limits
        are. `python scripts/list_operators.py` writes this page.""")
    return "\n\n".join(["# Supported operators", introduction, *torch_section(), *onnx_section()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
