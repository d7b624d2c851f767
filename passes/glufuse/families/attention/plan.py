"""The limits of attention. plugin/attention/ has the same formulas."""

from __future__ import annotations

from collections.abc import Sequence

from glufuse.errors import GlufuseError
from glufuse.weights.layout import round_up
from glufuse.workspace.plan import Bounds, Plan, PlanRequest

KIND = "Attention"
AXES = ("queries", "key depth", "value depth")
STEP = 16  # of a tile's queries, and of the depths in scratch
MAX_QUERIES = 48
_KEYS = 64
_MAX_PARTIALS = 512


def depths_of(shape: Sequence[int | None]) -> tuple[int, int]:
    if len(shape) != 3 or shape[1] is None or shape[2] is None:
        raise GlufuseError(f"Attention's shape is [{', '.join(AXES)}], not {list(shape)}")
    return shape[1], shape[2]


def workspace(queries: int, depth: int, value_depth: int) -> int:
    """A tile's scores, queries and sums, and one tile of keys or values as float32."""
    keys, values = round_up(depth, STEP), round_up(value_depth, STEP)
    return 4 * (queries * (_KEYS + keys + values) + _KEYS * max(keys, values))


def shared_workspace(value_depth: int) -> int:
    """The results of threads that each take a part of the keys, with their maxima and sums."""
    return 4 * _MAX_PARTIALS * (value_depth + 2)


def attention_bounds(request: PlanRequest) -> Bounds:
    depths = depths_of(request.shape)
    return Bounds(workspace(STEP, *depths), workspace(MAX_QUERIES, *depths))


def plan_attention(request: PlanRequest) -> Plan:
    depths, (minimum, maximum) = depths_of(request.shape), attention_bounds(request)
    request.require_budget(minimum)
    tile = MAX_QUERIES
    while tile > STEP and workspace(tile, *depths) > request.room(maximum):
        tile -= STEP
    shared = {"shared_workspace_bytes": shared_workspace(depths[1])}
    return Plan(
        tile, "queries", request.shape[0], workspace(tile, *depths), minimum, maximum, shared
    )
