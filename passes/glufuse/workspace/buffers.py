"""Plans ops without weights as Ascend C does: scratch is a few buffers of the input's size.

docs/workspace.md has the formulas and credits. Python's integers keep them exact for any size.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from glufuse.weights.layout import round_up
from glufuse.workspace.plan import MAX_TILE, Bounds, LiveBuffers, Plan, PlanRequest, product
from glufuse.workspace.targets import CPU

ALIGNMENT = 32
MIN_BUFFER = 256
# An op that needs no scratch gets a tile of this many elements on a CPU. The size hardly affects
# its speed.
_CPU_DIRECT_TILE = 4096


class Tiling(NamedTuple):
    """How an elementwise op is cut into tiles."""

    tensors: int  # the number of inputs and outputs
    cpu_tile: int  # elements in a tile on a CPU, if the op needs scratch
    step: int = 16  # a tile that needs scratch is a multiple of this


def round_down(size: int, step: int) -> int:
    return size // step * step


def buffer_bounds(request: PlanRequest, live: LiveBuffers) -> Bounds:
    tensor_bytes = max(math.prod(request.sizes) * request.element_size, MIN_BUFFER)
    return Bounds(
        live.live_nodes * MIN_BUFFER + live.extra, live.live_nodes * tensor_bytes + live.extra
    )


def max_tile(request: PlanRequest, scratch_per_element: int, tensors: int, cpu_tile: int) -> int:
    """Returns the max number of elements in a tile.

    On an Ascend chip, local memory also holds the input and output tiles, double-buffered.
    """
    if request.target is not CPU:
        buffered = 2 * tensors * request.element_size
        limit = request.target.usable_bytes // (scratch_per_element + buffered)
    elif request.budget is None or not scratch_per_element:
        limit = cpu_tile
    else:
        limit = MAX_TILE
    if request.budget is not None and scratch_per_element:
        limit = min(limit, request.budget // scratch_per_element)
    return limit


def plan_elementwise(request: PlanRequest, live: LiveBuffers, tiling: Tiling) -> Plan:
    count = product(request.shape)
    minimum, whole = buffer_bounds(dataclasses.replace(request, shape=[count or 1]), live)
    maximum = None if count is None else whole
    request.require_budget(minimum)
    per_element = live.live_nodes * request.element_size
    if per_element:
        tile = max_tile(request, per_element, tiling.tensors, tiling.cpu_tile)
        tile = min(tile, maximum // per_element) if maximum else tile
        tile = round_down(tile, tiling.step)
    else:
        step = ALIGNMENT // request.element_size
        tile = round_down(max_tile(request, 0, tiling.tensors, _CPU_DIRECT_TILE), step)
        tile = min(tile, round_up(count or tile, step))
    return Plan(tile, "elements", count, tile * per_element + live.extra, minimum, maximum)
