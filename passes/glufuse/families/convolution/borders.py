"""Keeps ONNX Runtime's transpose optimizer away from the ops next to a region of convolutions.

The optimizer pushes a Transpose down through the following nodes if there is another Transpose
below. It gets that wrong for some ops, such as a Resize or Pad with `axes`, and the model then
fails or gives other results. So any op that is not known to be safe counts as a hazard.

A border Transpose that could reach a hazard gets a barrier: Reshape(Flatten(x), Shape(x)), which
copies nothing. A Reshape alone would not do, since the optimizer drops it or moves through it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import onnx_ir as ir

from glufuse.families.convolution import layouts
from glufuse.families.convolution.nodes import OP_INFOS
from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.editing import Names, bypass, op_name, remove_unused, substitute
from glufuse.graph.facts import Facts, optional

NodeTest = Callable[[ir.Node], bool]

PUSHED_THROUGH = {*layouts.POINTWISE, *layouts.TRANSPOSES, "Concat", "Slice", "Split"}
_NOT_PUSHED_THROUGH = {"Constant", "Conv", "ConvTranspose", "Flatten", "Shape"}


def shield_borders(facts: Facts, original: Collection[ir.Node]) -> None:
    """Puts a barrier at each border that could reach a hazard.

    The borders are the Transposes of images that are not among the `original` nodes. A Reorder
    counts as one, because it becomes a Transpose when the library is not loaded.
    """
    model, exits = facts.model, []
    for node in facts.nodes:
        if any(_leaves_its_graph(value, node, model) for value in node.outputs):
            exits.append(node)
    above_hazard, below_hazard = above(facts, _is_hazard, exits), below(facts, _is_hazard)
    names = Names(model)
    for node in facts.nodes:
        order = layouts.moved_channels(node)
        if node in original or order is None:
            continue
        if facts.dtype(node.outputs[0]) != ops.FLOAT32:  # it came from an inlined function
            continue
        # For a sequence the two are the same Transpose.
        if order == layouts.to_first(len(order)) and node in above_hazard:
            _shield_output(facts, node, names)
        if order == layouts.to_last(len(order)) and node in below_hazard:
            _shield_input(facts, node, names)


def remove_barriers(model: ir.Model) -> list[ir.Node]:
    """Removes all barriers, and returns the nodes that stay as copies to give a graph output."""
    reshapes = [node for node in model.graph.all_nodes() if _behind_barrier(node)]
    leftovers: list[ir.Value] = []
    for node in reshapes:
        source = _behind_barrier(node)
        assert source is not None
        leftovers += [*filter(None, node.inputs), *node.outputs]
        node.replace_input_with(1, None)
        node.resize_inputs(1)
        bypass(node, source)
    remove_unused(model, leftovers)
    return [node for node in reshapes if node.graph]


def above(facts: Facts, is_target: NodeTest, known: Iterable[ir.Node] = ()) -> set[ir.Node]:
    """Returns the nodes from which a Transpose could be pushed down to a target.

    The `known` nodes count as such nodes from the start.
    """
    found = set(known)
    for node in reversed(facts.nodes):
        readers = {reader for value in node.outputs for reader in value.consumers()}
        if any(leads_to(reader, is_target, found) for reader in readers):
            found.add(node)
    return found


def below(facts: Facts, is_target: NodeTest) -> set[ir.Node]:
    """Returns the nodes from which a Transpose could be pushed up to a target."""
    found: set[ir.Node] = set()
    for node in facts.nodes:
        producers = [value.producer() for value in node.inputs if value]
        if any(leads_to(producer, is_target, found) for producer in producers if producer):
            found.add(node)
    return found


def leads_to(node: ir.Node, is_target: NodeTest, found: Collection[ir.Node]) -> bool:
    """Whether a node is a target, or one of the `found` nodes that a Transpose passes through."""
    return is_target(node) or (node in found and op_name(node) in PUSHED_THROUGH)


def _leaves_its_graph(value: ir.Value, producer: ir.Node, model: ir.Model) -> bool:
    """Whether a subgraph returns this value, or reads it from outside. Both need a barrier.

    ONNX Runtime inlines an If whose condition is constant, and can then push a Transpose past its
    end. Without the library, it may also replace a Transpose by an equal one from a function's
    body. A subgraph would then read that under a name which its own call of the function defines.
    """
    if value.is_graph_output() and value.graph is not model.graph:
        return True
    return any(reader.graph is not producer.graph for reader in value.consumers())


def _is_hazard(node: ir.Node) -> bool:
    if op_name(node) in PUSHED_THROUGH:
        return False
    if node.domain == ops.DOMAIN:
        return node.op_type not in OP_INFOS
    return op_name(node) not in _NOT_PUSHED_THROUGH and not _behind_barrier(node)


def _behind_barrier(node: ir.Node) -> ir.Value | None:
    """Returns the barrier's input if this node is the Reshape that ends a barrier."""
    if op_name(node) != "Reshape":
        return None
    flatten, shape = (value.producer() if (value := optional(node, i)) else None for i in (0, 1))
    if not flatten or not shape or (op_name(flatten), op_name(shape)) != ("Flatten", "Shape"):
        return None
    source = optional(flatten, 0)
    return source if source is optional(shape, 0) and not shape.attributes else None


def _barrier(facts: Facts, transpose: ir.Node, image: ir.Value, names: Names) -> Body:
    op = Body(facts.opsets[""])
    result = op.reshape_to(op.Flatten(image), op.Shape(image))
    names.assign(op.nodes, f"{image.name}.border")
    result.dtype = ops.FLOAT32
    result.shape = ir.Shape(facts.shape(image) or [None] * len(transpose.attributes["perm"].value))
    return op


def _shield_input(facts: Facts, transpose: ir.Node, names: Names) -> None:
    image = transpose.inputs[0]
    assert image is not None and transpose.graph is not None
    nodes = _barrier(facts, transpose, image, names).nodes
    transpose.graph.insert_before(transpose, nodes)
    transpose.replace_input_with(0, nodes[-1].outputs[0])


def _shield_output(facts: Facts, transpose: ir.Node, names: Names) -> None:
    """Inserts a barrier after a Transpose. Its output takes over that output's readers and name."""
    image = transpose.outputs[0]
    assert transpose.graph is not None
    nodes = _barrier(facts, transpose, image, names).nodes
    result = nodes[-1].outputs[0]
    proved, inner_name = result.shape, result.name
    substitute(image, result)
    for node in nodes[:-1]:
        node.replace_input_with(0, image)
    image.name = inner_name
    if result.shape is None and not result.is_graph_output():
        result.dtype, result.shape = ops.FLOAT32, proved
    transpose.graph.insert_after(transpose, nodes)
