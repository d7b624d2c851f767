"""From op, shape, type and budget to a tile and a workspace.

A plan never depends on the tensor being as large as its shape says, so it holds for every size.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from glufuse.errors import GlufuseError
from glufuse.tiling import attention, bounds, conv, gemm
from glufuse.tiling.bounds import ALIGNMENT, SCAN_ROWS, workspace_bounds
from glufuse.tiling.targets import CPU, Target, find_target

# The library refuses more than these.
_MOST_TILE = 1 << 24
_MOST_WORKSPACE = 1 << 30

# Tiles on a CPU, in elements. Only the first, which stays in the L1 cache, matters much to speed.
_CPU_WIDENED_TILE = 256
_CPU_DIRECT_TILE = 4096
_CPU_XOR_TILE = 8192
_CPU_SCAN_COLUMNS = 1024
# ONNX Runtime streams float32 rows whole, and only wide strips keep up with that.
_CPU_FLOAT32_SCAN_COLUMNS = 4096

_TILE_STEP = {"ReGLU": 32, "ReduceXorSum": 32}
_TENSORS = {"Swish": 2, "CumSum": 2, "ReduceXorSum": 2}  # inputs and outputs; a GLU has 3


@dataclass(frozen=True)
class Plan:
    tile: int
    unit: str  # what a tile counts
    extent: int | None  # how many of those units the shape has
    workspace_bytes: int
    workspace_min: int
    workspace_max: int | None
    attributes: Mapping[str, int] = field(default_factory=dict)  # particular to the op
    note: str | None = None

    @property
    def full_tiles(self) -> int | None:
        return None if self.extent is None else self.extent // self.tile

    @property
    def tail(self) -> int | None:
        return None if self.extent is None else self.extent % self.tile


@dataclass(frozen=True)
class _Request:
    op: str
    dtype: str
    size: int
    target: Target
    budget: int | None

    def require(self, least: int) -> None:
        if self.budget is not None and self.budget < least:
            raise GlufuseError(
                f"a workspace budget of {self.budget} bytes is below the minimum of {least} "
                f"for {self.op} in {self.dtype}"
            )

    def elements(self, scratch_per_element: int, cpu_default: int) -> int:
        """The most elements in a tile. A chip also holds inputs and outputs, double-buffered."""
        if self.target is not CPU:
            buffered = 2 * _TENSORS.get(self.op, 3) * self.size
            limit = self.target.usable_bytes // (scratch_per_element + buffered)
        elif self.budget is None or not scratch_per_element:
            limit = cpu_default
        else:
            limit = _MOST_TILE
        if self.budget is not None and scratch_per_element:
            limit = min(limit, self.budget // scratch_per_element)
        return limit


def plan(
    op: str,
    shape: Sequence[int | None],
    dtype: str,
    *,
    target: str = "cpu",
    workspace_budget: int | None = None,
    last_axis: bool = True,
    reuse_source: bool = False,
    integer: bool = False,
    winograd: bool = False,
) -> Plan:
    """Plan one node. None in `shape` is a dynamic size.

    CumSum's shape is folded to [outer, inner]. An MLP's is [rows, input, hidden, output] and a
    Linear's [rows, input, output]; `integer` says that they compute with 8-bit activations.
    Attention's is [queries, key depth, value depth]. A Conv's is [pixels, values in a window,
    output]; `winograd` says that it has 3x3 windows and uses that method.
    """
    request = _Request(
        op, dtype, bounds.element_size(op, dtype), find_target(target), workspace_budget
    )
    if dtype == "bfloat16" and not request.target.has_bfloat16:
        raise GlufuseError(f"{target} has no bfloat16")
    if any(extent is not None and extent < 1 for extent in shape):
        raise GlufuseError(f"shape {list(shape)} is empty; every size must be at least 1")
    if op in gemm.KINDS:
        return _plan_product(request, shape, integer)
    if op == attention.KIND:
        return _plan_attention(request, shape)
    if op == conv.KIND:
        return _plan_convolution(request, shape, winograd)
    if op == "CumSum":
        if not shape:
            raise GlufuseError("CumSum needs a shape of rank 1 or more")
        return _plan_scan(request, product(shape[:-1]), shape[-1], last_axis)
    return _plan_elementwise(request, product(shape), reuse_source)


def product(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else math.prod(size for size in sizes if size is not None)


def fold_rows(shape: Sequence[int], dtype: str) -> list[int]:
    """A shape as CumSum's bounds take it: [outer, inner], with each row padded."""
    return [
        math.prod(shape[:-1]),
        gemm.round_up(shape[-1], ALIGNMENT // bounds.element_size("CumSum", dtype)),
    ]


def _floor(size: int, step: int) -> int:
    return size // step * step


def _plan_elementwise(request: _Request, count: int | None, reuse_source: bool) -> Plan:
    def bounds_of(elements: int) -> bounds.Bounds:
        return workspace_bounds(request.op, [elements], request.dtype, reuse_source=reuse_source)

    least, most = bounds_of(1).min, None if count is None else bounds_of(count).max
    request.require(least)
    buffers, extra = bounds.live_buffers(request.op, request.dtype, reuse_source=reuse_source)
    per_element = buffers * request.size
    if per_element:
        tuned = _CPU_XOR_TILE if request.op == "ReduceXorSum" else _CPU_WIDENED_TILE
        tile = request.elements(per_element, tuned)
        tile = min(tile, most // per_element) if most else tile
        tile = _floor(tile, _TILE_STEP.get(request.op, 16))
    else:
        step = ALIGNMENT // request.size
        tile = _floor(request.elements(0, _CPU_DIRECT_TILE), step)
        tile = min(tile, gemm.round_up(count or tile, step))
    return Plan(tile, "elements", count, tile * per_element + extra, least, most)


def _plan_scan(request: _Request, outer: int | None, inner: int | None, last_axis: bool) -> Plan:
    def bounds_of(rows: int, columns: int) -> bounds.Bounds:
        return workspace_bounds("CumSum", [rows, columns], request.dtype, last_axis=last_axis)

    step = ALIGNMENT // request.size
    padded = None if inner is None else gemm.round_up(inner, step)
    least = bounds_of(1, step).min
    most = bounds_of(outer, padded).max if outer and padded else None
    request.require(least)
    per_element = (
        bounds.live_buffers("CumSum", request.dtype, last_axis=last_axis)[0] * request.size
    )
    if not last_axis:
        columns = _CPU_SCAN_COLUMNS if per_element else _CPU_FLOAT32_SCAN_COLUMNS
        tile = _floor(request.elements(per_element, columns), step)
        tile = min(tile, padded or tile)
        carried = per_element and (most is None or tile * per_element < most)
        note = "each strip of columns carries its sums from row to row" if carried else None
        segment = {"segment": _MOST_TILE}
        return Plan(tile, "columns", inner, tile * per_element, least, most, segment, note)
    room = request.elements(per_element, CPU.usable_bytes // per_element)
    if padded and SCAN_ROWS * padded <= room:
        rows = _floor(room // padded, SCAN_ROWS)
        rows, columns, note = min(rows, gemm.round_up(outer or rows, SCAN_ROWS)), padded, None
    else:
        rows, columns = SCAN_ROWS, _floor(room // SCAN_ROWS, step)
        note = f"rows are split every {columns} elements, and the sum is carried"
    workspace = rows * columns * per_element
    return Plan(rows, "rows", outer, workspace, least, most, {"segment": columns}, note)


def _plan_product(request: _Request, shape: Sequence[int | None], integer: bool) -> Plan:
    gemm.require_rank(request.op, shape)
    rows, sizes = shape[0], [size or 0 for size in shape[1:]]
    if not all(sizes):
        raise GlufuseError(f"only the rows of {request.op} can be dynamic")
    request.require(gemm.LEAST_WORKSPACE)
    # On a chip, half of the local memory is left for double-buffering rows and weights.
    room = _MOST_WORKSPACE if request.target is CPU else request.target.usable_bytes // 2
    tile, row_block, workspace, shared = gemm.block(
        rows, sizes, min(room, request.budget or room), integer
    )
    most = None if rows is None else gemm.most_workspace(rows, sizes[1])
    spaces = workspace, gemm.LEAST_WORKSPACE, most
    attributes, note = {"shared_workspace_bytes": shared}, None
    if row_block < min(rows or gemm.FAST_ROW_BLOCK, gemm.FAST_ROW_BLOCK):
        note = f"the budget holds {row_block} rows, so longer inputs may be slower than stock"
    if request.op == "Linear":
        return Plan(row_block, "rows", rows, *spaces, attributes, note)
    return Plan(
        tile, "hidden units", sizes[1], *spaces, {"row_block": row_block, **attributes}, note
    )


def _plan_convolution(request: _Request, shape: Sequence[int | None], winograd: bool) -> Plan:
    depth = conv.depth_of(shape)
    least, most = conv.bounds(depth, winograd=winograd)
    request.require(least)
    workspace = max(least, min(most, conv.room(request.target, request.budget)))
    if winograd:
        counts = range(conv.LEAST_TILES, conv.MOST_TILES + 1)
        tiles = max(n for n in counts if conv.winograd_workspace(n, depth) <= workspace)
        tile, workspace = tiles * conv.TILE_PIXELS, conv.winograd_workspace(tiles, depth)
        shared = conv.FEW_PIXELS * conv.row_bytes(depth)
    else:
        tile = min(conv.MOST_PIXELS, workspace // gemm.LEAST_WORKSPACE)
        shared = tile * conv.row_bytes(depth)
    return Plan(
        tile, "pixels", shape[0], workspace, least, most, {"shared_workspace_bytes": shared}
    )


def _plan_attention(request: _Request, shape: Sequence[int | None]) -> Plan:
    depths = attention.depths_of(shape)
    least, most = workspace_bounds(request.op, [1, *depths], request.dtype)
    request.require(least)
    room = most if request.target is CPU else request.target.usable_bytes // 2
    room, tile = min(room, request.budget or room), attention.MOST_QUERIES
    while tile > attention.STEP and attention.workspace(tile, *depths) > room:
        tile -= attention.STEP
    shared = {"shared_workspace_bytes": attention.shared_workspace(depths[1])}
    return Plan(tile, "queries", shape[0], attention.workspace(tile, *depths), least, most, shared)
