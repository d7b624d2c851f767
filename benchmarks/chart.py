"""Draws the README's chart, which shows each speed-up with the middle half of its rounds."""

from __future__ import annotations

from collections.abc import Mapping
from xml.sax.saxutils import escape

from glufuse.compare.timing import Comparison

# All sizes are in pixels.
_WIDTH, _LABELS, _BARS = 800, 390, 350
_TOP, _ROW, _BOTTOM = 10, 22, 50


def draw(results: Mapping[str, Comparison], caption: str) -> str:
    """Returns an SVG image with one bar for each label, on a background that suits any theme."""
    scale = _BARS / max(1, *(result.high for result in results.values()))
    end = _TOP + _ROW * len(results)

    def x(speedup: float) -> int:
        return _LABELS + round(scale * speedup)

    labels, values, bars, spreads = [], [], "", ""
    for row, (label, result) in enumerate(results.items()):
        y = _TOP + _ROW * row + _ROW // 2
        labels.append(f'<text x="{_LABELS - 8}" y="{y + 4}">{escape(label)}</text>')
        right = x(max(result.high, 1)) + 6
        values.append(f'<text x="{right}" y="{y + 4}">{result.speedup:.2f}x</text>')
        bars += f"M{_LABELS} {y}H{x(result.speedup)}"
        spreads += f"M{x(result.low)} {y}H{x(result.high)}"
    legend = "Speed relative to stock ONNX Runtime (dashed). Lines span the middle half of rounds."
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{end + _BOTTOM}"'
        f' viewBox="0 0 {_WIDTH} {end + _BOTTOM}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<path d="{bars}" stroke="#3b7dd8" stroke-width="14"/>',
        f'<path d="{spreads}" stroke="black"/>',
        f'<path d="M{x(1)} {_TOP}V{end}" stroke="#555" stroke-dasharray="4"/>',
        '<g text-anchor="end">',
        *labels,
        "</g>",
        *values,
        f'<text x="{_WIDTH // 2}" y="{end + 20}" text-anchor="middle">{legend}</text>',
        f'<text x="{_WIDTH // 2}" y="{end + 38}" text-anchor="middle">{escape(caption)}</text>',
        "</svg>",
    ]
    return "\n".join(lines) + "\n"
