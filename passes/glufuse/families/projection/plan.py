"""Plans the workspace of Linear and the MLPs.

Within these limits, plugin/gemm/driver.cc chooses the blocking at run time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from glufuse.errors import GlufuseError
from glufuse.weights.layout import CHUNK, PANEL, ceil_div, round_up
from glufuse.workspace.plan import MAX_WORKSPACE, Bounds, Plan, PlanRequest

_PAIR_ROW_BYTES = 2 * PANEL * 4  # one row's sums for a gate panel and a value panel
_DECODED_BYTES = CHUNK * PANEL * 4
_FLOAT_CHUNK_BYTES = CHUNK * 4
_INT8_CHUNK_BYTES = CHUNK + 4 * 8  # with a scale and a sum for each 32 values

MIN_WORKSPACE = _PAIR_ROW_BYTES
# With fewer rows in a block, long inputs read the weights too often to keep up with ORT.
FAST_ROW_BLOCK = 96
_MAX_ROWS = 264
_MAX_PAIRS = 4
_HIDDEN_PER_PAIR = 1024


class Blocking(NamedTuple):
    hidden_tile: int
    row_block: int
    workspace_bytes: int
    shared_bytes: int


AXES = {"MLP": ["rows", "input", "hidden", "output"], "Linear": ["rows", "input", "output"]}


def require_rank(op: str, shape: Sequence[int | None]) -> None:
    if len(shape) != len(AXES[op]):
        article = "an" if op == "MLP" else "a"
        axes = ", ".join(AXES[op])
        raise GlufuseError(f"{article} {op}'s shape is [{axes}], not {list(shape)}")


def max_workspace(rows: int | None, N: int) -> int:
    """Returns the scratch beyond which more is of no use. N is that of the first product."""
    pairs = min(_MAX_PAIRS, ceil_div(N, PANEL))
    return _DECODED_BYTES + pairs * min(rows or _MAX_ROWS, _MAX_ROWS) * _PAIR_ROW_BYTES


def choose_blocking(rows: int | None, sizes: Sequence[int], budget: int, integer: bool) -> Blocking:
    """Chooses the blocking. The budget goes to rows first, as each row block reads all weights.

    `sizes` is [input, output] for a Linear, and [input, hidden, output] for an MLP.
    """
    K, N, *outputs = sizes
    budget = min(budget, max_workspace(rows, N))
    row_block = min(rows or _MAX_ROWS, _MAX_ROWS, budget // _PAIR_ROW_BYTES)
    pair_bytes = row_block * _PAIR_ROW_BYTES
    decoded = _DECODED_BYTES if budget >= pair_bytes + _DECODED_BYTES else 0
    pairs = min(_MAX_PAIRS, (budget - decoded) // pair_bytes) if decoded else 1
    chunk_bytes = _INT8_CHUNK_BYTES if integer else _FLOAT_CHUNK_BYTES
    shared_row, tile = ceil_div(K, CHUNK) * chunk_bytes, 0
    if outputs:
        tiles = ceil_div(N, pairs * _HIDDEN_PER_PAIR)
        tile = ceil_div(N, tiles * CHUNK) * CHUNK
        shared_row += tile // CHUNK * chunk_bytes
        shared_row += round_up(outputs[0], PANEL) * 4 if tile < N else 0
    return Blocking(tile, row_block, decoded + pairs * pair_bytes, row_block * shared_row)


def product_bounds(request: PlanRequest) -> Bounds:
    require_rank(request.kind, request.shape)
    return Bounds(MIN_WORKSPACE, max_workspace(request.sizes[0], request.sizes[2]))


def plan_product(request: PlanRequest) -> Plan:
    """Plans a Linear or an MLP.

    The flag `integer` says that the rows are rounded to 8 bits, and so take less room.
    """
    require_rank(request.kind, request.shape)
    rows, sizes = request.shape[0], [size or 0 for size in request.shape[1:]]
    if not all(sizes):
        raise GlufuseError(f"only the rows of {request.kind} can be dynamic")
    request.require_budget(MIN_WORKSPACE)
    integer = request.flags.get("integer", False)
    tile, row_block, workspace, shared = choose_blocking(
        rows, sizes, request.room(MAX_WORKSPACE), integer
    )
    spaces = workspace, MIN_WORKSPACE, None if rows is None else max_workspace(rows, sizes[1])
    attributes, note = {"shared_workspace_bytes": shared}, None
    if row_block < min(rows or FAST_ROW_BLOCK, FAST_ROW_BLOCK):
        note = f"the budget holds {row_block} rows, so longer inputs may be slower than stock"
    if request.kind == "Linear":
        return Plan(row_block, "rows", rows, *spaces, attributes, note)
    attributes = {"row_block": row_block, **attributes}
    return Plan(tile, "hidden units", sizes[1], *spaces, attributes, note)
