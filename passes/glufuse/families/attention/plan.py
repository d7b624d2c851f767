"""Plans the tile and workspace of attention. plugin/attention/ has the same formulas."""

from __future__ import annotations

from collections.abc import Sequence

from glufuse.errors import GlufuseError
from glufuse.weights.layout import round_up
from glufuse.workspace.plan import Bounds, Plan, PlanRequest

KIND = "Attention"
AXES = ("queries", "key head_dim", "value head_dim")
# The number of queries in a tile, and each head_dim in scratch, is a multiple of this.
STEP = 16
MAX_QUERIES = 48
_KEYS = 64  # keys in a tile
_MAX_PARTIALS = 512
_STAGED_TOKENS = 1024


def head_dims_of(shape: Sequence[int | None]) -> tuple[int, int]:
    if len(shape) != 3 or shape[1] is None or shape[2] is None:
        raise GlufuseError(f"Attention's shape is [{', '.join(AXES)}], not {list(shape)}")
    return shape[1], shape[2]


def workspace(queries: int, head_dim: int, value_head_dim: int) -> int:
    """Returns the bytes for a tile's scores, queries and sums, and one tile of keys or values.

    All of them are float32.
    """
    keys, values = round_up(head_dim, STEP), round_up(value_head_dim, STEP)
    return 4 * (queries * (_KEYS + keys + values) + _KEYS * max(keys, values))


def shared_workspace(value_head_dim: int) -> int:
    """Returns the bytes for the partial results of threads that each take a part of the keys.

    Each partial result comes with the max and the sum of its softmax.
    """
    return 4 * _MAX_PARTIALS * (value_head_dim + 2)


def staging_workspace(window: int, width: int) -> int:
    """Returns the bytes for the keys and values that a long step on a sliding cache reads."""
    return 2 * 4 * (window - 1 + _STAGED_TOKENS) * width


def attention_bounds(request: PlanRequest) -> Bounds:
    head_dims = head_dims_of(request.shape)
    return Bounds(workspace(STEP, *head_dims), workspace(MAX_QUERIES, *head_dims))


def plan_attention(request: PlanRequest) -> Plan:
    head_dims, (minimum, maximum) = head_dims_of(request.shape), attention_bounds(request)
    request.require_budget(minimum)
    tile = MAX_QUERIES
    while tile > STEP and workspace(tile, *head_dims) > request.room(maximum):
        tile -= STEP
    shared = {"shared_workspace_bytes": shared_workspace(head_dims[1])}
    return Plan(
        tile, "queries", request.shape[0], workspace(tile, *head_dims), minimum, maximum, shared
    )
