"""Plans the workspace of a mixture of experts. plugin/experts/ has the same formulas."""

from __future__ import annotations

from glufuse.errors import GlufuseError
from glufuse.families.projection.plan import MIN_WORKSPACE, choose_blocking, max_workspace
from glufuse.weights.layout import CHUNK, PANEL, round_up
from glufuse.workspace.plan import MAX_WORKSPACE, Bounds, Plan, PlanRequest

KIND = "MoE"
AXES = ("tokens", "k", "input", "hidden")
MAX_EXPERTS = 1 << 16
_ROUTED_TOKENS = 4096  # how many tokens are routed at a time
_ROUTE_BYTES = 16  # an index and a weight, once by token and once by expert


def _sizes(request: PlanRequest) -> list[int]:
    sizes = [size or 0 for size in request.shape[1:]]
    if len(request.shape) != len(AXES) or not all(sizes):
        raise GlufuseError(f"an MoE's shape is [{', '.join(AXES)}], not {list(request.shape)}")
    return sizes


def expert_bounds(request: PlanRequest) -> Bounds:
    return Bounds(MIN_WORKSPACE, max_workspace(None, _sizes(request)[2]))


def plan_experts(request: PlanRequest) -> Plan:
    """A tile is a block of rows. Each token is one row for each of its k experts."""
    k, width, hidden = _sizes(request)
    request.require_budget(MIN_WORKSPACE)
    blocking = choose_blocking(None, [width, hidden], request.room(MAX_WORKSPACE), False)
    row_bytes = 4 * (round_up(width, CHUNK) + round_up(hidden, CHUNK) + round_up(width, PANEL))
    shared = blocking.row_block * row_bytes + _ROUTED_TOKENS * k * _ROUTE_BYTES
    tokens, spaces = request.shape[0], (blocking.workspace_bytes, *expert_bounds(request))
    rows = None if tokens is None else tokens * k
    return Plan(blocking.row_block, "rows", rows, *spaces, {"shared_workspace_bytes": shared})
