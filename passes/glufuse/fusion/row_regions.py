"""Finds the nodes above a value that compute nothing but its rows, each row alone."""

from __future__ import annotations

import heapq
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from glufuse.fusion.family import Families
from glufuse.fusion.op_info import TAKES_KEPT
from glufuse.graph import ops, row_ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import DEQUANTIZERS, Facts, optional


@dataclass(frozen=True)
class RowRegion:
    """Nodes in the graph's order, each with the indices of the inputs that hold its rows."""

    nodes: dict[ir.Node, list[int]]

    @property
    def inputs(self) -> list[ir.Value]:
        """The values whose rows enter the region. They broadcast to the rows of its result."""
        values = [node.inputs[index] for node, indices in self.nodes.items() for index in indices]
        return [v for v in dict.fromkeys(values) if v and v.producer() not in self.nodes]

    def from_its_products(self, multiply_adds: Mapping[ir.Node, float]) -> RowRegion:
        """Drops the nodes that have no product above them, since fewer rows would save little."""
        kept: dict[ir.Node, list[int]] = {}
        for node, indices in self.nodes.items():
            producers = {value.producer() for i in indices if (value := node.inputs[i])}
            if multiply_adds.get(node) or not producers.isdisjoint(kept):
                kept[node] = indices
        return RowRegion(kept)


def region_above(
    facts: Facts, families: Families, value: ir.Value, reader: ir.Node | None
) -> RowRegion:
    """Returns the region that gives `value` to `reader`, or to the graph's outputs if that is None.

    A node is left out if anything else needs one of its results.
    """
    rank = len(facts.shape(value) or ())
    found: dict[ir.Node, list[int]] = {} if reader is None else {reader: [0]}

    def is_internal(output: ir.Value) -> bool:
        if output.is_graph_output() and (reader is not None or output is not value):
            return False
        if output.uses() and len(facts.shape(output) or ()) != rank:
            return False
        return all(index in found.get(node, ()) for node, index in output.uses())

    # Later nodes come first, so that all of a node's readers are decided before it is.
    pending, seen = [-facts.position(value)], set()
    while pending and rank > 1:
        position = -heapq.heappop(pending)
        if position < 0 or position in seen:
            continue
        seen.add(position)
        node = facts.nodes[position]
        if node.graph is not value.graph or not all(map(is_internal, node.outputs)):
            continue
        if indices := _varying_inputs(facts, families, node):
            found[node] = indices
            for source in filter(None, (node.inputs[index] for index in indices)):
                heapq.heappush(pending, -facts.position(source))
    return RowRegion({node: found[node] for node in reversed(found) if node is not reader})


def _varying_inputs(facts: Facts, families: Families, node: ir.Node) -> list[int]:
    """Returns the indices of the inputs that differ from row to row, if the node can be cut."""
    info = families.info(node)
    if info and node.attributes.get_int(TAKES_KEPT):  # its mask has all the rows
        return []
    indices = info.row_inputs(facts, node) if info else row_ops.row_inputs(facts, node)
    varying = []
    for index in indices:
        value = optional(node, index)
        if value is None:
            continue
        sizes = facts.shape(value)
        # ONNX Runtime would no longer merge a dequantizer with its reader.
        if sizes is None or op_name(value.producer()) in DEQUANTIZERS or facts.dtype(value) is None:
            return []
        # ONNX Runtime keeps such a value in float32 or not, depending on the nodes next to it, and
        # float16.py relies on that. Only the Casts and copies after a fused node are safe to cross.
        is_copy = op_name(node) == "Cast" or (op_name(node) == "Sum" and len(node.inputs) == 1)
        if facts.dtype(value) in (ops.FLOAT16, ops.BFLOAT16) and not is_copy:
            return []
        if any(size != 1 for size in sizes[:-1]):
            varying.append(index)
    return varying
