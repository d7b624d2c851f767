"""The ops with experts that the report lists if not fused, with the work of one token."""

from __future__ import annotations

from collections.abc import Sequence

from glufuse.families.experts.plan import KIND
from glufuse.fusion.op_info import StockOp, Use
from glufuse.graph import ops
from glufuse.graph.facts import optional


def _chosen_experts(use: Use, weights: Sequence[int], per_element: Sequence[float]) -> float:
    """Counts the multiply-adds of the k experts that one row is routed to.

    The experts lie along the first axis of each weight. `per_element` says how many weights each
    stored element holds.
    """
    total = 0.0
    for index, count in zip(weights, per_element, strict=True):
        value = optional(use.node, index)
        if value and (sizes := use.facts.shape(value)) and sizes[0]:
            total += use.size(index) / sizes[0] * count
    return use.attribute("k", 1) * total


def _float_experts(use: Use) -> float:
    return _chosen_experts(use, (2, 4, 6), (1, 1, 1))


def _quantized_experts(use: Use) -> float:
    bits = use.attribute("expert_weight_bits", 4)
    each = [use.attribute(f"fc{number}_expert_weight_bits") or bits for number in (1, 2, 3)]
    return _chosen_experts(use, (2, 5, 8), [8 / max(bits, 1) for bits in each])


def _packed_experts(use: Use) -> float:
    """The weights are in blocks of bytes, so only their first two axes give sizes."""
    gate, down = (optional(use.node, index) for index in (2, 4))
    sizes = [(value and use.facts.shape(value)) or () for value in (gate, down)]
    if any(len(shape) != 3 for shape in sizes):
        return 0
    matrices = 3 if optional(use.node, 3) else 2
    return use.attribute("k", 1) * matrices * (sizes[0][1] or 0) * (sizes[1][1] or 0)


STOCK_OPS = {
    f"{ops.MICROSOFT}.MoE": StockOp(KIND, _float_experts),
    f"{ops.MICROSOFT}.MoEPacked": StockOp(KIND, _packed_experts),
    f"{ops.MICROSOFT}.QMoE": StockOp(KIND, _quantized_experts),
}
