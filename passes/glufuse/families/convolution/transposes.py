"""Cancels the Transposes between nodes on images, so that only a region's borders keep one.

A Transpose out of a layout is moved down through the nodes that work in either layout, if there is
a Transpose back into that layout below. The two then cancel.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from glufuse.families.convolution import layouts
from glufuse.families.convolution.layouts import RANK, Axes
from glufuse.graph.body import Body
from glufuse.graph.editing import Names, bypass, op_name, remove_unused, substitute, turn_into_copy
from glufuse.graph.facts import Facts


def cancel_transposes(facts: Facts, leaving: Axes) -> None:
    """Cancels each Transpose whose `perm` is `leaving` against its inverse further down."""
    model, names = facts.model, Names(facts.model)
    entering = tuple(map(leaving.index, range(RANK)))
    images = {node: layouts.images_of(facts, node) for node in facts.nodes}
    wanted: set[ir.Value | None] = set()
    for node in reversed(facts.nodes):
        if _transposes(node, entering):
            wanted.add(node.inputs[0])
        elif not wanted.isdisjoint(node.outputs):
            wanted.update(images[node])
    # Inputs are recorded by index, since the values themselves are replaced along the way.
    sinking = {
        node: [index for index, value in enumerate(node.inputs) if value in images[node]]
        for node in facts.nodes
        if not wanted.isdisjoint(node.outputs)
    }

    def before_leaving(node: ir.Node, index: int) -> ir.Value | None:
        value = node.inputs[index]
        producer = value.producer() if value else None
        if producer and _transposes(producer, leaving) and producer.graph is node.graph:
            return producer.inputs[0]
        return None

    maybe_unused: list[ir.Value] = []
    for node in facts.nodes:
        inputs = list(filter(None, node.inputs))
        if _transposes(node, entering) and (source := before_leaving(node, 0)):
            bypass(node, source)
            maybe_unused += [*inputs, *node.outputs]
        elif op_name(node) == "Shape" and inputs and (source := before_leaving(node, 0)):
            _bypass_for_shape(node, source, leaving, names)
            maybe_unused += inputs
        elif sinking.get(node) and all(before_leaving(node, index) for index in sinking[node]):
            for index in sinking[node]:
                node.replace_input_with(index, before_leaving(node, index))
            _renumber_axes(facts, node, leaving, names)
            maybe_unused += [
                *inputs,
                *(_leave_after(node, v, leaving, names) for v in node.outputs),
            ]
    remove_unused(model, maybe_unused)


def _transposes(node: ir.Node, axes: Axes) -> bool:
    is_transpose = op_name(node) == "Transpose" and len(node.inputs) == len(node.outputs) == 1
    return is_transpose and tuple(node.attributes.get_ints("perm", ())) == axes


def _bypass_for_shape(shape: ir.Node, source: ir.Value, leaving: Axes, names: Names) -> None:
    """Makes a Shape read the Transpose's input, so that it does not keep the Transpose alive."""
    op = Body(0)
    start, end = (shape.attributes.get_int(name) for name in ("start", "end"))
    turn_into_copy(shape, op.Gather(op.Shape(source), op.integers(leaving[start:end])))
    _insert_before(shape, op, names)


def _renumber_axes(facts: Facts, node: ir.Node, leaving: Axes, names: Names) -> None:
    op = Body(0)
    if node.op_type in ("Concat", "Split"):
        node.attributes["axis"] = ir.AttrInt64("axis", leaving[node.attributes.get_int("axis", 0)])
    elif node.op_type == "Slice" and (given := node.inputs[layouts.SLICE_AXES]):
        axes = facts.constant(given)
        assert axes is not None
        moved = np.array(leaving, axes.dtype)[axes]
        node.replace_input_with(layouts.SLICE_AXES, op.Constant(value=ir.tensor(moved)))
    elif scales := layouts.nearest_scales(facts, node):
        moved = np.empty(RANK, np.float32)
        moved[list(leaving)] = scales
        node.replace_input_with(layouts.RESIZE_SCALES, op.Constant(value=ir.tensor(moved)))
    _insert_before(node, op, names)


def _insert_before(node: ir.Node, op: Body, names: Names) -> None:
    assert node.graph is not None
    names.assign(op.nodes, f"{node.outputs[0].name}.axes")
    node.graph.insert_before(node, op.nodes)


def _leave_after(node: ir.Node, output: ir.Value, leaving: Axes, names: Names) -> ir.Value:
    """Inserts a Transpose after an output. It takes over that output's readers and name."""
    assert node.graph is not None
    transpose = ir.node("Transpose", [None], {"perm": leaving})
    substitute(output, transpose.outputs[0])
    transpose.replace_input_with(0, output)
    transpose.name = output.name = names.fresh(f"{output.name}.moved")
    output.shape = None
    node.graph.insert_after(node, transpose)
    return transpose.outputs[0]
