"""Plans the workspace of linear attention. plugin/linear_attention/ has the same formula."""

from __future__ import annotations

from glufuse.errors import GlufuseError
from glufuse.workspace.plan import Bounds, Plan, PlanRequest

KIND = "LinearAttention"
AXES = ("tokens", "key head_dim", "value head_dim", "query heads for each state")
CHUNK_TOKENS = 16


def workspace(key_dim: int, value_dim: int, queries: int) -> int:
    """Returns the bytes for a chunk's keys and queries, and their products with state and keys."""
    return 4 * CHUNK_TOKENS * ((1 + queries) * (key_dim + value_dim + CHUNK_TOKENS) + key_dim)


def recurrence_bounds(request: PlanRequest) -> Bounds:
    sizes = [size or 0 for size in request.shape[1:]]
    if len(request.shape) != len(AXES) or not all(sizes):
        raise GlufuseError(f"{KIND}'s shape is [{', '.join(AXES)}], not {list(request.shape)}")
    return Bounds(workspace(*sizes), workspace(*sizes))


def plan_recurrence(request: PlanRequest) -> Plan:
    """A chunk of another size would round differently, so there is only one plan."""
    needed = recurrence_bounds(request).min
    request.require_budget(needed)
    return Plan(CHUNK_TOKENS, "tokens", request.shape[0], needed, needed, needed)
