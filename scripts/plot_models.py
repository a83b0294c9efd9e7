"""Draws models.svg, the README's plot, from the tables of whole models and generation in performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
FORWARD = r"^\| (\S+) \| ([^|]+) \| GPU \|.* ([\d.]+) \|$"
GENERATION = r"^\| (Decoding|Prefill), ([^|]+) \| [\d.]+ \| [\d.]+ \| [\d.]+ \(([\d.]+)\)"

text = (DOCS / "performance.md").read_text(encoding="utf-8")
ratios = {f"{model}, {size}": float(ratio) for model, size, ratio in re.findall(FORWARD, text, re.M)}
for step, size, ratio in re.findall(GENERATION, text, re.M):
    ratios[f"Llama-3-8B {step.lower()}, {size}"] = float(ratio)
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "models"})
figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color="#0072b2"), fmt=" %.2f")
axes.axvline(1, color="black", linewidth=1)
axes.set(xlabel="Speed on an H100, where PyTorch in bfloat16 is 1", xmargin=0.1)
axes.invert_yaxis()
figure.savefig(DOCS / "models.svg", metadata={"Date": None, "Creator": None})
