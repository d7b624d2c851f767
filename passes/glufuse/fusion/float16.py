"""Where a float16 site has to take and give float32, so that it overflows no sooner than before.

ONNX Runtime has no float16 kernel for most arithmetic. It runs such a node in float32, and drops
each pair of Casts of which one is its own, so that values between the nodes may pass 65,504. It
also widens a node that has a float16 kernel, such as Reshape or LayerNormalization, but only if
all of that node's neighbours are widened. A Cast of ours is not.

So a fused node computes in float32 between Casts. Next to a node that may have a float16 kernel it
also gets a Sum of one input: a copy without such a kernel, which stands in for the replaced nodes.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from glufuse.fusion.site import Site
from glufuse.graph import ops
from glufuse.graph.editing import Names, bypass, op_name
from glufuse.graph.facts import CASTS, Facts
from glufuse.graph.shapes import inference
from glufuse.graph.shapes.known import ShapeRules
from glufuse.library import library_narrows_float16

_WIDENED = {"Abs", "Add", "Conv", "Div", "Erf", "Exp", "Gemm", "MatMul", "Mul", "Neg", "Sigmoid"}
_WIDENED |= {"Softplus", "Sub", "Tanh"}
_NEVER_NARROWED = {*_WIDENED, "Cast", "Constant", "Gelu", "Relu", "Sum"}


def library_hazard(model: ir.Model, fused_shapes: ShapeRules) -> str | None:
    """Returns how registering any library would harm this model in the installed ONNX Runtime.

    Returns None if it would not.
    """
    if not library_narrows_float16():
        return None
    known = inference.infer(model, fused_shapes)
    for node in model.graph.all_nodes():
        is_float16 = any(known[output].dtype == ops.FLOAT16 for output in node.outputs)
        if is_float16 and node.domain != ops.DOMAIN and op_name(node) not in _NEVER_NARROWED:
            return (
                f"with a library, this ONNX Runtime runs nodes like {node.op_type} in float16, "
                "where they can overflow; use 1.23 or newer"
            )
    return None


def open_edges(facts: Facts, site: Site) -> set[ir.Value]:
    """Returns a widened site's operands and outputs, except those that its own Casts convert."""
    edges: set[ir.Value] = set()
    if site.dtype != ops.FLOAT16 or not site.needs_float32(facts):
        return edges
    for node in facts.between(site.operands, *site.outputs):
        if op_name(node) not in CASTS:
            edges.update(set(facts.data_inputs(node)).intersection(site.operands))
            edges.update(set(node.outputs).intersection(site.outputs))
    return edges


def _stays_widened(facts: Facts, node: ir.Node, *, is_reader: bool) -> bool:
    """Whether ONNX Runtime surely runs a neighbour in float32, whatever it first rewrites."""
    name = op_name(node)
    # It removes an op that adds 0 or multiplies by 1.
    if name not in _WIDENED or any(facts.scalar(v) in (0, 1) for v in node.inputs if v):
        return False
    # An Add may become the end of a LayerNormalization or, with a MatMul, a Gemm between Reshapes.
    if is_reader:
        return name != "MatMul" or all(op_name(n) != "Add" for n in node.outputs[0].consumers())
    return name != "Add"


def _converts(facts: Facts, node: ir.Node) -> bool:
    """Whether a node is a Cast between float16 and float32, which ours cancels."""
    if op_name(node) != "Cast" or node.inputs[0] is None:
        return False
    types = {value.dtype or facts.dtype(value) for value in (node.inputs[0], node.outputs[0])}
    return types == {ops.FLOAT16, ops.FLOAT32}


def _needs_copy(facts: Facts, site: Site, neighbour: ir.Node, *, is_reader: bool) -> bool:
    """Whether a Sum of one input must stand between our Cast and a neighbour, to keep it widened.

    A copy costs nothing beside a matrix product, so a site with matrices does not rely on the list
    of ops that ONNX Runtime widens.
    """
    if _converts(facts, neighbour) or op_name(neighbour) == "Sum":
        return False
    # ONNX Runtime never widens a node for its neighbours' sake if it gives an output of the graph.
    result = neighbour.outputs[0]
    if is_reader and result.is_graph_output() and facts.dtype(result) == ops.FLOAT16:
        return False
    return bool(site.matrices) or not _stays_widened(facts, neighbour, is_reader=is_reader)


@dataclass(frozen=True)
class Edge:
    """A Cast that we added at one of a site's `open_edges`."""

    site: Site
    cast: ir.Node


def keep_float32(facts: Facts, edge: Edge, names: Names) -> list[ir.Value]:
    """Keeps a value in float32 across an edge, by bypassing a pair of Casts or adding a Sum.

    Returns the values that may have lost their readers.
    """
    is_input = edge.cast.outputs[0].dtype == ops.FLOAT32
    return (_join_input if is_input else _join_output)(facts, edge, names)


def _join_input(facts: Facts, edge: Edge, names: Names) -> list[ir.Value]:
    cast, (narrow,) = edge.cast, edge.cast.inputs
    producer = narrow.producer() if narrow else None
    if producer is None or producer.graph is not cast.graph or not cast.outputs[0].uses():
        return []
    if _converts(facts, producer) and (wide := producer.inputs[0]):
        bypass(cast, wide)
        return [cast.outputs[0]]
    if _needs_copy(facts, edge.site, producer, is_reader=False):
        cast.replace_input_with(0, _copy(producer, cast.inputs[0], names))
    return []


def _join_output(facts: Facts, edge: Edge, names: Names) -> list[ir.Value]:
    cast, (wide,), narrow = edge.cast, edge.cast.inputs, edge.cast.outputs[0]
    assert wide is not None
    suspects, copy = [narrow], None
    for reader, index in narrow.uses():
        if reader.graph is not cast.graph:
            continue
        if _converts(facts, reader):
            bypass(reader, wide)
            suspects.append(reader.outputs[0])
        elif _needs_copy(facts, edge.site, reader, is_reader=True):
            copy = copy or _copy(cast, narrow, names)
            reader.replace_input_with(index, copy)
    return suspects


def _copy(producer: ir.Node, value: ir.Value | None, names: Names) -> ir.Value:
    assert value is not None and producer.graph is not None
    node = ir.node("Sum", [value])
    names.assign([node], f"{value.name}.widened")
    producer.graph.insert_after(producer, node)
    return node.outputs[0]
