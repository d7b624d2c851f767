"""The limits of convolutions. plugin/conv/ has the same formulas."""

from __future__ import annotations

from collections.abc import Sequence

from glufuse.errors import GlufuseError
from glufuse.tiling import gemm
from glufuse.tiling.gemm import DEPTH_STEP, PANEL, round_up
from glufuse.tiling.targets import CPU, Target

KIND = "Conv"
MOST_PIXELS = 264
# Winograd's tiles have 4x4 pixels, and 36 points for each channel of 3x3 taps.
TILE_PIXELS, LEAST_TILES, MOST_TILES = 16, 6, 30
FEW_PIXELS = 25  # which go without that method
_POINTS, _TAPS = 36, 9
_LINE = 16  # floats
# Small weights meet a few rows at a time, which then lie in the worker's own scratch.
_MOST_DIRECT_BYTES = 256 << 10
_MOST_BYTES = 2 << 20


def depth_of(shape: Sequence[int | None]) -> int:
    if len(shape) != 3 or shape[1] is None or shape[2] is None:
        raise GlufuseError(
            f"a Conv's shape is [pixels, window's values, output], not {list(shape)}"
        )
    return shape[1]


def room(target: Target, budget: int | None) -> int:
    """On a chip, half of the local memory is left for double-buffering."""
    most = _MOST_BYTES if target is CPU else target.usable_bytes // 2
    return most if budget is None else min(most, budget)


def bounds(depth: int, *, winograd: bool) -> tuple[int, int]:
    if winograd:
        return winograd_workspace(LEAST_TILES, depth), winograd_workspace(MOST_TILES, depth)
    return gemm.LEAST_WORKSPACE, _MOST_DIRECT_BYTES


def row_bytes(depth: int) -> int:
    """Of one window, in an odd number of cache lines."""
    return 4 * (round_up(depth, _LINE) | _LINE)


def winograd_workspace(tiles: int, depth: int) -> int:
    """The tiles' points for all channels, and their sums for one panel."""
    channels = round_up(-(-depth // _TAPS), DEPTH_STEP)
    return 4 * (tiles * (_POINTS * channels + _LINE) + _POINTS * (tiles * PANEL + _LINE))
