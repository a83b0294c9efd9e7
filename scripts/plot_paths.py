"""Draws paths.svg. It needs matplotlib: tvm-fp8 bench --paths --json | python scripts/plot_paths.py"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

STYLES = {
    "register": {"color": "#0072b2", "marker": "o"},
    "shared": {"color": "#d55e00", "marker": "s"},
    "direct": {"color": "#009e73", "marker": "^"},
    "native": {"color": "#cc79a7", "marker": "D"},
    "default": {"color": "black", "linestyle": "--"},
    "cublas_bf16": {"color": "gray", "linestyle": ":"},
}

bench = json.load(sys.stdin)
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "paths"})
figure, panels = plt.subplots(1, 2, figsize=(10, 4.2), sharey=True, layout="constrained")
for panel, (activations, rows) in zip(panels, bench["results"].items(), strict=True):
    sizes = [row["shape"][0] for row in rows]
    for name in rows[0]["microseconds"]:
        panel.loglog(sizes, [row["microseconds"][name] for row in rows], label=name, **STYLES[name])
    panel.set(title=f"{activations} by e4m3, {bench['machine']}", xlabel="M")
    panel.set_xticks(sizes, map(str, sizes), rotation=45)
    panel.set_yticks([10, 30, 100, 300, 1000], ["10", "30", "100", "300", "1000"])
    panel.minorticks_off()
    panel.grid(alpha=0.3)
panels[0].set_ylabel("Microseconds (lower is better)")
panels[0].legend()
figure.savefig(Path(__file__).parents[1] / "docs/paths.svg", metadata={"Date": None, "Creator": None})
