"""Plans the tile and workspace of a convolution. plugin/conv/ has the same formulas.

K is the number of values in one window: the input channels times the kernel's height and width.
"""

from __future__ import annotations

from collections.abc import Sequence

from glufuse.errors import GlufuseError
from glufuse.families.projection.plan import MIN_WORKSPACE
from glufuse.weights.layout import CHUNK, K_STEP, PANEL, round_up
from glufuse.workspace.plan import Bounds, Plan, PlanRequest

KIND = "Conv"
AXES = ("pixels", "window's values", "output")
MAX_PIXELS = 264
# A Winograd tile has 4x4 output pixels. For each channel it turns 3x3 taps into 36 points.
TILE_PIXELS, MIN_TILES, MAX_TILES = 16, 6, 30
_POINTS, _TAPS, _ROW_POINTS = 36, 9, 6
# The lengths of a filter that Winograd's method takes along one axis.
LINE_TAPS = range(3, 34)
# A run transforms all its filters at once if they take no more than this.
MAX_SHARED_FILTER_BYTES = 16 << 20
MAX_NORM_BANDS = 64
_LINE = 16  # floats in a cache line
# The max workspace of the direct method. With small weights a worker takes a few im2col rows at a
# time, and keeps them in its own scratch.
_MAX_DIRECT_BYTES = 256 << 10
MAX_BYTES = 2 << 20


def k_of(shape: Sequence[int | None]) -> int:
    if len(shape) != 3 or shape[1] is None or shape[2] is None:
        raise GlufuseError(f"a Conv's shape is [{', '.join(AXES)}], not {list(shape)}")
    return shape[1]


def _bounds(k: int, *, winograd: bool) -> tuple[int, int]:
    if winograd:
        return winograd_workspace(MIN_TILES, k), winograd_workspace(MAX_TILES, k)
    return MIN_WORKSPACE, _MAX_DIRECT_BYTES


def row_bytes(k: int) -> int:
    """Returns the bytes of one im2col row, padded to an odd number of cache lines."""
    return 4 * (round_up(k, _LINE) | _LINE)


def winograd_workspace(tiles: int, k: int) -> int:
    """Returns the bytes for the tiles' points, their sums for one panel, and a piece of filters.

    Tiles along one axis have fewer points. Their products have a K of up to half the window's.
    """
    channels = round_up(-(-k // _TAPS), K_STEP)
    piece = _ROW_POINTS * (min(round_up(-(-k // 2), K_STEP), CHUNK) * PANEL + _LINE)
    return 4 * (_POINTS * (tiles * (channels + PANEL) + 2 * _LINE) + piece)


def norm_workspace(channels: int, bands: int) -> int:
    """Returns the bytes for a group norm's sums over each band, and its channels' factors."""
    return round_up(channels, PANEL) * (16 * bands + 12)


def convolution_bounds(request: PlanRequest) -> Bounds:
    return Bounds(*_bounds(k_of(request.shape), winograd=request.flags.get("winograd", False)))


def plan_convolution(request: PlanRequest) -> Plan:
    """Plans a convolution. The flag `winograd` says that it may use Winograd's method."""
    k, (minimum, maximum) = k_of(request.shape), convolution_bounds(request)
    request.require_budget(minimum)
    workspace = max(minimum, min(maximum, request.room(MAX_BYTES)))
    if request.flags.get("winograd"):
        counts = range(MIN_TILES, MAX_TILES + 1)
        tiles = max(n for n in counts if winograd_workspace(n, k) <= workspace)
        tile, workspace = tiles * TILE_PIXELS, winograd_workspace(tiles, k)
        filters = (
            4 * _POINTS * round_up(-(-k // _TAPS), K_STEP) * round_up(request.shape[2] or 0, PANEL)
        )
        shared = max(MAX_PIXELS * row_bytes(k), min(filters, MAX_SHARED_FILTER_BYTES))
    else:
        tile = min(MAX_PIXELS, workspace // MIN_WORKSPACE)
        shared = tile * row_bytes(k)
    attributes = {"shared_workspace_bytes": shared}
    return Plan(tile, "pixels", request.shape[0], workspace, minimum, maximum, attributes)
