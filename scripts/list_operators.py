"""Writes docs/operators.md from the importers' tables."""

import collections
import textwrap
from collections.abc import Iterable
from pathlib import Path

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
    assert not by_kind, f"{list(by_kind)} need a title"
    rows.append(f"| Decomposed by torch, beyond its default set | {listed(FROM_TORCH)} |")
    rows.append(f"| Decomposed here | {listed(str(op).split('.')[1] for op in OURS)} |")
    return [
        "## PyTorch",
        paragraph(f"""
            These are ATen's names. Any operator that `torch.export`'s default decompositions reduce to them is
            imported too, such as `linear`, `silu`, `einsum`, `lstm` or `scaled_dot_product_attention`, and so is
            `torch.cond` if its branches give the same shapes. Tensors may be {listed(DTYPES)}."""),
        "\n".join(["| Kind | Operators |", "| --- | --- |", *rows]),
    ]


def page() -> str:
    introduction = paragraph("""
        `compile_model` imports these operators, and refuses any other by name. [Compiled models](models.md#how-an-import-is-checked)
        says how they are tested, and where their limits are. `python scripts/list_operators.py` writes this page.""")
    return "\n\n".join(["# Supported operators", introduction, *torch_section()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
