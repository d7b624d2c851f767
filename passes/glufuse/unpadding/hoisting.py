"""Computes values before the first layer, although the model computes them later.

Exporters often build each layer's mask from the shapes of that layer's tensors. The copies use the
shape of the tokens instead, and equal ones are merged.
"""

from __future__ import annotations

import onnx_ir as ir

from glufuse.graph.body import Body
from glufuse.graph.editing import op_name, subgraphs
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.shapes.symbols import Size
from glufuse.unpadding.flow import Flow


class Hoister:
    """Records its nodes in `op`, which must be inserted before the first node that skips rows."""

    def __init__(self, flow: Flow, op: Body) -> None:
        self._flow, self._facts, self._op = flow, flow.facts, op
        self._start = self._facts.position(flow.skipping[0].outputs[0])
        self._early: dict[ir.Value, ir.Value] = {}
        self._equal: dict[object, list[ir.Value]] = {}
        self.sizes = op.Slice(op.Shape(flow.tokens), op.integers([0]), op.integers([2]))

    def hoist(self, value: ir.Value) -> ir.Value:
        for node in self._late_nodes(value):
            self._early.update(zip(node.outputs, self._copy(node), strict=True))
        return self._early.get(value, value)

    def _reads_token_shape(self, node: ir.Node) -> bool:
        return op_name(node) == "Shape" and node.inputs[0] in self._flow.from_tokens

    def _late_nodes(self, value: ir.Value) -> list[ir.Node]:
        found, pending = set[ir.Node](), [value]
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is None or node in found or value in self._early:
                continue
            if self._facts.position(value) < self._start:
                continue
            if value in self._flow.from_tokens or subgraphs(node):
                raise _too_late(value)
            found.add(node)
            if not self._reads_token_shape(node) and self._facts.constant(value) is None:
                pending += filter(None, node.inputs)
        return sorted(found, key=lambda node: self._facts.position(node.outputs[0]))

    def _copy(self, node: ir.Node) -> list[ir.Value]:
        op, first = self._op, node.outputs[0]
        array = self._facts.constant(first) if len(node.outputs) == 1 else None
        sizes = self._flow.symbols.elements(first) if self._reads_token_shape(node) else None
        inputs = [value and self._early.get(value, value) for value in node.inputs]
        key: object
        if array is not None:
            key = array.dtype, array.shape, array.tobytes()
        elif sizes is not None:
            key = tuple(sizes)
        else:
            stated = (
                ir.serde.serialize_attribute(x).SerializeToString()
                for x in node.attributes.values()
            )
            key = op_name(node), len(node.outputs), *stated, *inputs
        if key in self._equal:
            return self._equal[key]
        if array is not None:
            outputs = [op.Constant(value=ir.tensor(array))]
        elif self._reads_token_shape(node):
            if not sizes:
                raise _too_late(first)
            outputs = [op.Concat(*(self._size(size, first) for size in sizes), axis=0)]
        else:
            count, attributes = len(node.outputs), dict(node.attributes)
            outputs = list(
                op.op_multi_out(
                    node.op_type, inputs, attributes, num_outputs=count, domain=node.domain
                )
            )
        self._equal[key] = outputs
        return outputs

    def _size(self, size: Size, shape: ir.Value) -> ir.Value:
        op, flow = self._op, self._flow
        if size.number is not None:
            return op.integers([size.number])
        for axes, whole in (
            ([0], flow.batch),
            ([1], flow.length),
            ([0, 1], flow.batch * flow.length),
        ):
            if size == whole:
                return op.ReduceProd(op.Gather(self.sizes, op.integers(axes)))
        raise _too_late(shape)


def _too_late(value: ir.Value) -> Refused:
    reason = f"a mask or a selection depends on '{value.name}', which the first layer cannot know"
    return Refused(Code.VARIANT, reason)
