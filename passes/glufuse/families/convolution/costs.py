"""Whether a region of convolutions keeps up with ONNX Runtime's own layout and kernels.

Costs are in multiply-adds, and are fitted to benchmarks/sweep.py.
"""

from __future__ import annotations

from collections.abc import Sequence

from glufuse.families.convolution.conv import Convolution
from glufuse.weights.layout import PANEL, round_up

_STOCK_PANEL = 16
_SWISH = 20  # for each value, as a node of its own
_BORDER = 45  # for each value that a Transpose moves
# The time of our products over ONNX Runtime's.
_DIRECT, _WINOGRAD = 1.05, 0.6


def why_slower(
    convolutions: Sequence[tuple[Convolution, float]], border_values: float
) -> str | None:
    """Each comes with its area. That and the borders are for one pixel of the region's input."""
    saved = 0.0
    for site, area in convolutions:
        saved += area * site.width * _SWISH * site.has_swish
        if not site.is_depthwise:
            stock = site.width if site.width < _STOCK_PANEL else round_up(site.width, _STOCK_PANEL)
            ours = round_up(site.width, PANEL) * (_WINOGRAD if site.is_winograd else _DIRECT)
            saved += area * site.depth * (stock - ours)
    if saved < _BORDER * border_values:
        return "its region saves less than the Transposes at its borders would cost"
    return None
