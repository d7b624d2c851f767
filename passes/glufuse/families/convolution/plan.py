"""The limits of convolutions. plugin/conv/ has the same formulas."""

from __future__ import annotations

from collections.abc import Sequence

from glufuse.errors import GlufuseError
from glufuse.families.projection.plan import MIN_WORKSPACE
from glufuse.weights.layout import K_STEP, PANEL, round_up
from glufuse.workspace.plan import Bounds, Plan, PlanRequest

KIND = "Conv"
AXES = ("pixels", "window's values", "output")
MAX_PIXELS = 264
# Winograd's tiles have 4x4 pixels, and 36 points for each channel of 3x3 taps.
TILE_PIXELS, MIN_TILES, MAX_TILES = 16, 6, 30
FEW_PIXELS = 25  # which go without that method
_POINTS, _TAPS = 36, 9
_LINE = 16  # floats
# Small weights meet a few rows at a time, which then lie in the worker's own scratch.
_MAX_DIRECT_BYTES = 256 << 10
MAX_BYTES = 2 << 20


def depth_of(shape: Sequence[int | None]) -> int:
    if len(shape) != 3 or shape[1] is None or shape[2] is None:
        raise GlufuseError(f"a Conv's shape is [{', '.join(AXES)}], not {list(shape)}")
    return shape[1]


def _bounds(depth: int, *, winograd: bool) -> tuple[int, int]:
    if winograd:
        return winograd_workspace(MIN_TILES, depth), winograd_workspace(MAX_TILES, depth)
    return MIN_WORKSPACE, _MAX_DIRECT_BYTES


def row_bytes(depth: int) -> int:
    """Of one window, in an odd number of cache lines."""
    return 4 * (round_up(depth, _LINE) | _LINE)


def winograd_workspace(tiles: int, depth: int) -> int:
    """The tiles' points for all channels, and their sums for one panel."""
    channels = round_up(-(-depth // _TAPS), K_STEP)
    return 4 * (tiles * (_POINTS * channels + _LINE) + _POINTS * (tiles * PANEL + _LINE))


def convolution_bounds(request: PlanRequest) -> Bounds:
    return Bounds(*_bounds(depth_of(request.shape), winograd=request.flags.get("winograd", False)))


def plan_convolution(request: PlanRequest) -> Plan:
    """The flag `winograd` says that it has 3x3 windows and uses that method."""
    depth, (minimum, maximum) = depth_of(request.shape), convolution_bounds(request)
    request.require_budget(minimum)
    workspace = max(minimum, min(maximum, request.room(MAX_BYTES)))
    if request.flags.get("winograd"):
        counts = range(MIN_TILES, MAX_TILES + 1)
        tiles = max(n for n in counts if winograd_workspace(n, depth) <= workspace)
        tile, workspace = tiles * TILE_PIXELS, winograd_workspace(tiles, depth)
        shared = FEW_PIXELS * row_bytes(depth)
    else:
        tile = min(MAX_PIXELS, workspace // MIN_WORKSPACE)
        shared = tile * row_bytes(depth)
    attributes = {"shared_workspace_bytes": shared}
    return Plan(tile, "pixels", request.shape[0], workspace, minimum, maximum, attributes)
