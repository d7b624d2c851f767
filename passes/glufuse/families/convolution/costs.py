"""Estimates whether a fused region is as fast as ONNX Runtime's own layout and kernels.

Costs are in multiply-adds, and are fitted to benchmarks/sweep.py.
"""

from __future__ import annotations

from collections.abc import Sequence

from glufuse.families.convolution.conv import Convolution
from glufuse.weights.layout import PANEL, round_up

_STOCK_PANEL = 16  # ONNX Runtime pads the output channels to a multiple of this
_SWISH_COST = 20  # for each value, if Swish runs as a separate node
_TRANSPOSE_COST = 45  # for each value that a Transpose moves
# The time of a multiply-add in each of our methods, relative to ONNX Runtime's.
_DIRECT_TIME, _WINOGRAD_TIME = 1.05, 0.6


def why_slower(
    convolutions: Sequence[tuple[Convolution, float]], border_values: float
) -> str | None:
    """Returns why the region would be slower if it were fused, or None if it would not.

    Each convolution comes with its number of output pixels. That number and `border_values`, the
    values that Transposes move, are counted for one pixel of the region's input.
    """
    saved = 0.0
    for site, area in convolutions:
        n = site.out_channels
        saved += area * n * _SWISH_COST * site.has_swish
        if not site.is_depthwise:
            stock = n if n < _STOCK_PANEL else round_up(n, _STOCK_PANEL)
            ours = round_up(n, PANEL) * (_WINOGRAD_TIME if site.is_winograd else _DIRECT_TIME)
            saved += area * site.k * (stock - ours)
    if saved < _TRANSPOSE_COST * border_values:
        return "its region saves less than the Transposes at its borders would cost"
    return None
