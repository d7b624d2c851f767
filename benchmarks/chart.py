"""The README's chart: each model's speed-up, with the middle half of its rounds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(results: Sequence[Mapping[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(8.5, 0.32 * len(results) + 1), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(results):
        axes.barh(row, result["speedup"], color="#3b7dd8", height=0.65)
        axes.plot([result["low"], result["high"]], [row, row], color="black", linewidth=1)
        axes.text(result["high"] + 0.02, row, f"{result['speedup']:.2f}x", va="center", size=9)
    axes.set_yticks(range(len(results)), [f"{r['model']}: {r['work']}" for r in results], size=9)
    axes.invert_yaxis()
    axes.axvline(1, color="#555555", linestyle="--", linewidth=1)
    axes.set_xlim(0, 0.15 + max(result["high"] for result in results))
    axes.set_xlabel("Speed relative to stock ONNX Runtime (dashed)")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "glufuse"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
