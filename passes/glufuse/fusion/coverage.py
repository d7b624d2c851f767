"""How much of a model's work is fused, which nodes do the rest, and how large its weights are.

Work is in multiply-adds with weights, for one token or one pixel of the model's input.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from glufuse.fusion import other_products
from glufuse.fusion.family import Families
from glufuse.fusion.op_info import USUAL_SIDE, StockOp, Use, pooled_rows, strided_rows
from glufuse.graph.editing import op_name, subgraphs
from glufuse.graph.facts import Facts, optional

_GLOBAL_POOLS = {"GlobalAveragePool", "GlobalMaxPool", "QLinearGlobalAveragePool"}
# Below this share of the work, even a kernel that took no time would gain less than noise hides.
_MIN_WORTHWHILE_SHARE = 0.02


class Unfused(NamedTuple):
    use: Use
    op: StockOp
    multiply_adds: float


@dataclass
class Coverage:
    fused: float = 0.0
    other_fused: float = 0.0  # the fused work without weights, as multiply-adds that take as long
    unfused: list[Unfused] = field(default_factory=list)
    # The multiply-adds of each node with weights, for one row of its own result.
    for_one_row: dict[ir.Node, float] = field(default_factory=dict)

    @property
    def total(self) -> float:
        return self.fused + sum(node.multiply_adds for node in self.unfused)

    @property
    def is_worthwhile(self) -> bool:
        return self.fused + self.other_fused >= _MIN_WORTHWHILE_SHARE * self.total


def measure(facts: Facts, families: Families) -> Coverage:
    coverage, stock_ops = Coverage(), other_products.STOCK_OPS | families.stock_ops
    rows: dict[ir.Value, float] = {}  # how many each value has, for one row of the model's input
    stored: set[ir.Value] = set()
    for node in facts.nodes:
        inputs = list(filter(None, node.inputs))
        stored.update(value for value in inputs if value.is_initializer())
        stored.update(_scanned_weights(node, stored))
        is_cast_weight = op_name(node) == "CastLike" and optional(node, 0) in stored
        if (is_cast_weight or stored.issuperset(inputs)) and not subgraphs(node):
            stored.update(node.outputs)
            continue
        input_rows = [rows.get(x, 1.0) if x and x not in stored else 0.0 for x in node.inputs]
        use = Use(facts, node, stored, input_rows if inputs else [1.0])
        if not node.outputs:
            continue
        if info := families.info(node):
            count = info.rows(use)
            coverage.for_one_row[node] = info.multiply_adds(use)
            coverage.fused += count * coverage.for_one_row[node]
            coverage.other_fused += info.other_work(use) * count if count else 0
        elif op := stock_ops.get(op_name(node)) or other_products.unknown_op(facts, node):
            count = _rows(use) if op.rows is strided_rows else op.rows(use)
            if (multiply_adds := op.multiply_adds(use)) is not None:
                coverage.for_one_row[node] = multiply_adds
                coverage.unfused.append(Unfused(use, op, count * multiply_adds))
        else:
            count = _rows(use)
        rows |= dict.fromkeys(node.outputs, count)
    return coverage


def _rows(use: Use) -> float:
    """Counts the rows of a stock node's result, for one row of the model's input."""
    node = use.node
    if op_name(node) in ("Shape", "Size"):
        return 0
    if node.op_type in _GLOBAL_POOLS:
        return pooled_rows(use)
    if op_name(node) == "ReduceMean":
        return _rows_of_mean(use)
    given = optional(node, 2) if op_name(node) == "Resize" else None
    scales = None if given is None else use.facts.constant(given)
    growth = 1 if scales is None else math.prod(scales.ravel().tolist())
    return strided_rows(use) * (growth if 0 < growth < math.inf else 1)


def _rows_of_mean(use: Use) -> float:
    """A mean along the last axis alone is a normalization's, and keeps the rows."""
    x, given = optional(use.node, 0), optional(use.node, 1)
    sizes = (x and use.facts.shape(x)) or ()
    axes = (use.facts.integers(given) if given else use.node.attributes.get_ints("axes")) or ()
    reduced = {axis % len(sizes) for axis in axes} if sizes else set()
    if reduced <= {len(sizes) - 1}:
        return strided_rows(use)
    if len(sizes) == 4 and len(reduced) > 1:
        return pooled_rows(use)
    return strided_rows(use) / math.prod(sizes[axis] or USUAL_SIDE for axis in reduced)


def _scanned_weights(node: ir.Node, stored: set[ir.Value]) -> list[ir.Value]:
    """Returns the inputs of a Scan's body that are slices of weights, such as one layer's."""
    if op_name(node) != "Scan" or not subgraphs(node):
        return []
    first = len(node.inputs) - node.attributes.get_int("num_scan_inputs", 0)
    pairs = zip(node.inputs[first:], subgraphs(node)[0].inputs[first:], strict=False)
    return [inner for outer, inner in pairs if outer in stored]


def weight_bytes(model: ir.Model) -> int:
    tensors = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    for node in model.graph.all_nodes():
        if op_name(node) == "Constant":
            tensors.append(node.attributes.get_tensor("value"))
    distinct = {id(tensor): tensor for tensor in tensors if tensor is not None}
    return sum(t.nbytes for t in distinct.values() if t.dtype != ir.DataType.STRING)
