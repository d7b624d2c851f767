"""Removing the nodes that are proved to pass their input on unchanged."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.editing import substitute
from glufuse.graph.facts import Facts
from glufuse.graph.shapes.constants import stored_tensor


def drop_no_ops(facts: Facts, nodes: list[ir.Node], renamable: Iterable[ir.Node] = ()) -> None:
    """Lets the readers of these nodes read their inputs, where that changes nothing.

    To keep the name of a graph's output, it may rename a result of `nodes` or of `renamable`.
    """
    new = {*nodes, *renamable}
    for node in nodes:
        source, output = node.inputs[0] if node.inputs else None, node.outputs[0]
        if source is None or not _changes_nothing(facts, node):
            continue
        if not output.is_graph_output():
            if output.shape is not None and source.producer() in new:
                source.type, source.shape = output.type, output.shape
            output.replace_all_uses_with(source)
        elif (
            source.producer() in new and not source.is_graph_output() and source.graph is node.graph
        ):
            name = source.name
            substitute(output, source)
            output.name = name


def _changes_nothing(facts: Facts, node: ir.Node) -> bool:
    if node.op_type in ("Identity", "Sum") and len(node.inputs) == 1:
        return True
    if node.op_type == "Cast":
        source = node.inputs[0]
        return source is not None and facts.dtype(source) == node.attributes.get_int("to")
    if node.op_type == "Slice" and len(node.inputs) == 4:
        starts, ends = (value and facts.integers(value) for value in node.inputs[1:3])
        return starts == [0] and ends == [ops.SLICE_END]
    if node.op_type == "Transpose":
        order = node.attributes.get_ints("perm")
        return order is not None and list(order) == sorted(order)
    neutral = {"Mul": 1, "Add": 0, "Reshape": 0}.get(node.op_type, math.nan)
    other = node.inputs[-1]
    tensor = stored_tensor(other) if other and not math.isnan(neutral) else None
    if tensor is None or not np.all(tensor.numpy() == neutral):
        return False
    return node.op_type == "Reshape" or _fits(facts, tensor.shape.numpy(), node.inputs[0])


def _fits(facts: Facts, shape: Sequence[int], value: ir.Value | None) -> bool:
    """Whether broadcasting a value with this shape is proved not to change the value's shape."""
    sizes = (value and facts.shape(value)) or ()
    pairs = zip(shape[::-1], sizes[::-1], strict=False)
    return len(shape) <= len(sizes) and all(size in (1, proved) for size, proved in pairs)
