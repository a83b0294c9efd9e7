"""Draws linear.svg: tvm-fp8 bench --more-shapes --json | python scripts/plot_linear.py"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PANELS = {
    "cublaslt_tensor/rowwise": "Rowwise, against cuBLASLt per tensor",
    "best_fast/rowwise_fast": "Rowwise and fast, against the best fast peer",
    "torch_block/block": "Block 128, against torch's",
    "cublas_bf16/weight_only": "Weight-only, against cuBLAS bfloat16",
}
MODELS = {
    "Llama-3-8B": {"color": "#0072b2", "marker": "o"},
    "Qwen2.5-7B": {"color": "#d55e00", "marker": "x"},
}

bench = json.load(sys.stdin)
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "linear"})
figure, panels = plt.subplots(2, 2, figsize=(10, 6.5), sharex=True, layout="constrained")
sizes = sorted({row["shape"][0] for row in bench["results"]})
for panel, (ratio, title) in zip(panels.flat, PANELS.items(), strict=True):
    for model, style in MODELS.items():
        rows = [row for row in bench["results"] if (4096 in row["shape"][1:]) == (model == "Llama-3-8B")]
        points = [(row["shape"][0], row["ratios"][ratio]) for row in rows if row["ratios"][ratio]]
        panel.scatter(*zip(*points, strict=True), s=18, label=model, **style)
    panel.axhline(1, color="gray", linewidth=1)
    panel.set(title=title, xscale="log")
    panel.set_xticks(sizes, map(str, sizes), rotation=60)
    panel.minorticks_off()
panels[0, 0].legend()
figure.supxlabel(f"M, on an {bench['machine']}. Each point is one layer.")
figure.supylabel("The peer's time over ours")
figure.savefig(Path(__file__).parents[1] / "docs/linear.svg", metadata={"Date": None, "Creator": None})
