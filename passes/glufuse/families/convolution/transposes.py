"""Cancels the Transposes between nodes on images, so that only a region's borders keep one."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from glufuse.families.convolution import layouts
from glufuse.families.convolution.layouts import Axes
from glufuse.families.convolution.nodes import is_in_region
from glufuse.families.convolution.sinking import Sinker
from glufuse.graph.body import Body
from glufuse.graph.editing import remove_unused, turn_into_copy
from glufuse.graph.facts import Facts


class Transposes(Sinker):
    def __init__(self, facts: Facts, leaving: Axes) -> None:
        """It cancels each Transpose whose `perm` is `leaving` against its inverse."""
        super().__init__(facts, tuple(map(leaving.index, range(len(leaving)))))
        self._leaving = leaving

    def enters(self, node: ir.Node) -> bool:
        return layouts.is_transpose(node, self.entering)

    def before_leaving(self, value: ir.Value) -> ir.Value | None:
        node = value.producer()
        return node.inputs[0] if node and layouts.is_transpose(node, self._leaving) else None

    def enter(self, op: Body, value: ir.Value, rank: int) -> ir.Value:
        if missing := self.rank - rank:
            value = op.along("Unsqueeze", value, range(missing))
        return op.Transpose(value, perm=self.entering)

    def leave(self, op: Body, value: ir.Value) -> ir.Value:
        value.shape = None
        return op.Transpose(value, perm=self._leaving)

    def adapt(self, op: Body, node: ir.Node) -> None:
        leaving = self._leaving
        if node.op_type in ("Concat", "Split"):
            axis = leaving[node.attributes.get_int("axis", 0)]
            node.attributes["axis"] = ir.AttrInt64("axis", axis)
        elif node.op_type == "Slice" and (given := node.inputs[layouts.SLICE_AXES]):
            axes = self.facts.constant(given)
            assert axes is not None
            moved = np.array(leaving, axes.dtype)[axes]
            node.replace_input_with(layouts.SLICE_AXES, op.Constant(value=ir.tensor(moved)))
        elif scales := layouts.nearest_scales(self.facts, node):
            moved = np.empty(self.rank, np.float32)
            moved[list(leaving)] = scales
            node.replace_input_with(layouts.RESIZE_SCALES, op.Constant(value=ir.tensor(moved)))

    def redirect_shape(self, op: Body, shape: ir.Node, source: ir.Value) -> None:
        start, end = (shape.attributes.get_int(name) for name in ("start", "end"))
        turn_into_copy(shape, op.Gather(op.Shape(source), op.integers(self._leaving[start:end])))


def share_entries(facts: Facts) -> None:
    """Lets the fused nodes of a graph that read one image from outside share its Transpose."""
    first: dict[tuple[object, ...], ir.Value] = {}
    copies: list[ir.Value] = []
    for node in facts.nodes:
        perm = layouts.moved_channels(node)
        if perm is None or not any(map(is_in_region, node.outputs[0].consumers())):
            continue
        result = node.outputs[0]
        shared = first.setdefault((node.graph, perm, *facts.data_inputs(node)), result)
        if shared is not result and not result.is_graph_output():
            result.replace_all_uses_with(shared)
            copies.append(result)
    remove_unused(facts.model, copies)
