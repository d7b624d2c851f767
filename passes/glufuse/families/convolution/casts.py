"""Cancels the Casts between the nodes of a float16 region, which then stays in float32.

ONNX Runtime, too, keeps float32 between such nodes. fusion/float16.py explains the Sums.
"""

from __future__ import annotations

from collections.abc import Container

import onnx_ir as ir

from glufuse.families.convolution import layouts
from glufuse.families.convolution.sinking import Sinker
from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts


def _is_copy(node: ir.Node | None) -> bool:
    return node is not None and op_name(node) == "Sum" and len(node.inputs) == 1


def _casts_to(node: ir.Node | None, dtype: ir.DataType) -> bool:
    return node is not None and op_name(node) == "Cast" and node.attributes.get_int("to") == dtype


class Casts(Sinker):
    def __init__(self, facts: Facts, rank: int, earlier: Container[ir.Node]) -> None:
        """A Cast among the `earlier` nodes is the model's own, and may be meant to round."""
        super().__init__(facts, layouts.to_last(rank))
        added = (node for node in facts.nodes if node not in earlier)
        self._ours = {node for node in added if _casts_to(node, ops.FLOAT16)}

    def enters(self, node: ir.Node) -> bool:
        for reader in node.outputs[0].consumers() if _casts_to(node, ops.FLOAT32) else ():
            if layouts.is_transpose(reader, self.entering) or op_name(reader) == layouts.SWISH:
                return True
        return False

    def is_transparent(self, node: ir.Node) -> bool:
        return _is_copy(node)

    def before_leaving(self, value: ir.Value) -> ir.Value | None:
        node = value.producer()
        while node and _is_copy(node) and node.inputs[0]:
            node = node.inputs[0].producer()
        return node.inputs[0] if node and node in self._ours else None

    def enter(self, op: Body, value: ir.Value, rank: int) -> ir.Value:
        return op.widen(value)

    def leave(self, op: Body, value: ir.Value) -> ir.Value:
        value.type = ir.TensorType(ops.FLOAT32)
        narrow = op.Cast(value, to=int(ops.FLOAT16))
        self._ours.add(op.nodes[-1])
        return op.Sum(narrow)

    def adapt(self, op: Body, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs if op_name(node) in layouts.POINTWISE else ()):
            is_limit = node.op_type == "Clip" and index > 0
            if value and (is_limit or layouts.is_number(self.facts, value, self.rank)):
                node.replace_input_with(index, op.widen(value))

    def redirect_shape(self, op: Body, shape: ir.Node, source: ir.Value) -> None:
        shape.replace_input_with(0, source)
