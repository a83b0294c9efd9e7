"""Draws linear.svg from two files: the JSON of `bench --seeded-shapes`, and then that of `bench narrow`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

WEIGHTS = {"fp8": ("FP8", "#0072b2", "o"), "nvfp4": ("NVFP4", "#d55e00", "x")}


def points(rows: list[dict], ratio: str) -> tuple[list, list]:
    return [row["shape"][0] for row in rows], [row["ratios"][ratio] for row in rows]


seeded, narrow = (json.loads(Path(name).read_text(encoding="utf-8")) for name in sys.argv[1:])
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "linear"})
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), sharex=True, layout="constrained")
left.scatter(*points(seeded["results"], "cublaslt_tensor/rowwise"), s=14, color="#0072b2")
left.set(title="Rowwise, against cuBLASLt per tensor", xscale="log")
rows = [row for size in ("few", "some", "many") for row in narrow[f"{size}_tokens"]["results"]]
for name, (label, color, marker) in WEIGHTS.items():
    right.scatter(*points(rows, f"cublas_bf16/{name}"), s=18, label=label, color=color, marker=marker)
right.set(title="Weight-only, against cuBLAS in bfloat16")
right.legend()
for panel in (left, right):
    panel.axhline(1, color="gray", linewidth=1)
figure.supxlabel(f"M, on an {seeded['machine']}. Each point is one layer.")
figure.supylabel("The peer's time over ours")
figure.savefig(Path(__file__).parents[1] / "docs/linear.svg", metadata={"Date": None, "Creator": None})
