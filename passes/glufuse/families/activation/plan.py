"""Plans the scratch memory and the tile size of activations."""

from __future__ import annotations

from glufuse.families.activation import table
from glufuse.workspace.buffers import MIN_BUFFER, Tiling, plan_elementwise
from glufuse.workspace.plan import LiveBuffers, Plan, PlanRequest

# The tile of a 16-bit activation on a CPU, in elements. As float32 it fits the L1 cache.
_CPU_TILE = 256


def activation_buffers(request: PlanRequest) -> LiveBuffers:
    if request.element_size == 2:
        counts = {row.kind: row.live_buffers for row in table.ACTIVATIONS}
        return LiveBuffers(counts.get(request.kind, 0), 0)
    return LiveBuffers(0, MIN_BUFFER if request.kind == table.RELU.kind else 0)


def plan_activation(request: PlanRequest) -> Plan:
    tensors = 2 if request.kind == "Swish" else 3
    step = 32 if request.kind == table.RELU.kind else 16
    return plan_elementwise(request, activation_buffers(request), Tiling(tensors, _CPU_TILE, step))
