"""Putting fused nodes into a model, in the place of their sites."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from glufuse.fusion.float16 import Edge, keep_float32, open_edges
from glufuse.fusion.replacement import Replacement, fused_among
from glufuse.fusion.site import Site
from glufuse.graph import ops, versions
from glufuse.graph.body import Body
from glufuse.graph.editing import (
    Names,
    op_name,
    remove_unused,
    substitute,
    turn_into_copy,
    values_of,
)
from glufuse.graph.facts import Facts
from glufuse.graph.shapes.known import MAX_RANK


def apply(model: ir.Model, facts: Facts, replacements: Sequence[Replacement]) -> None:
    """Replaces each site with its fused node, and removes what is then unused.

    A site must be listed before the sites whose outputs it reads, so that its new node's inputs are
    updated when those are replaced.
    """
    if not replacements:
        return
    model.opset_imports[ops.DOMAIN] = ops.VERSION
    model.ir_version = max(model.ir_version, versions.FIRST_IR_VERSION_WITH_FUNCTIONS)
    names = Names(model)
    _unhide_operands(model, replacements, names)
    all_open = [open_edges(facts, replacement.site) for replacement in replacements]
    stored: dict[int, ir.Value] = {}
    leftovers: list[ir.Value] = []
    edges: list[Edge] = []
    for replacement, open_values in zip(replacements, all_open, strict=True):
        site = replacement.site
        weights = {}
        for role, tensor in replacement.spec.weights.items():
            if id(tensor) not in stored:
                tensor.name = names.fresh(f"{site.output.name}.{role}")
                stored[id(tensor)] = ir.val(
                    tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor
                )
                model.graph.register_initializer(stored[id(tensor)])
            weights[role] = stored[id(tensor)]
        leftovers += [*site.outputs, *site.measured]
        _redirect_shape_readers(facts, site, names)
        casts = _replace(facts, replacement, weights, names)
        edges += [Edge(site, cast) for value, cast in casts.items() if value in open_values]
        if (ops.DOMAIN, replacement.op, "") not in model.functions:
            function = replacement.function(model)
            model.functions[function.identifier()] = function
    remove_unused(model, leftovers)
    # An output that nothing reads any more has just lost its Cast.
    edges = [edge for edge in edges if edge.cast.graph is not None]
    bypassed = [value for edge in edges for value in keep_float32(facts, edge, names)]
    remove_unused(model, bypassed)


def _unhide_operands(model: ir.Model, replacements: Sequence[Replacement], names: Names) -> None:
    """Renames the values in subgraphs that would shadow an operand from an outer graph."""
    inner: dict[str | None, list[ir.Value]] = defaultdict(list)
    for graph in model.graph.subgraphs():
        for value in values_of(graph):
            inner[value.name].append(value)
    for site in (replacement.site for replacement in replacements):
        for operand in site.operands:
            if operand.graph is not site.output.graph:
                for value in inner.pop(operand.name, ()):
                    value.name = names.fresh(value.name or "")


def _redirect_shape_readers(facts: Facts, site: Site, names: Names) -> None:
    """Gives each Shape node that reads an inner value the shape that `Site.measure` computes."""
    for value in site.measured:
        readers = [node for node in facts.readers(value) if node not in facts.data_readers(value)]
        if not readers or value.graph is None:
            continue
        op = Body(facts.opsets[""])
        shape = site.measure(op, value)
        for reader in readers:
            start, end = (reader.attributes.get_int(name) for name in ("start", "end"))
            bounds = [[start or 0], [MAX_RANK if end is None else end]]
            part = op.Slice(shape, *map(op.integers, bounds)) if reader.attributes else shape
            turn_into_copy(reader, part)
        names.assign(op.nodes, f"{value.name}.shape")
        value.graph.insert_before(readers[0], op.nodes)


def _replace(
    facts: Facts, replacement: Replacement, weights: Mapping[str, ir.Value], names: Names
) -> dict[ir.Value, ir.Node]:
    """Inserts the nodes of one replacement, and lets them take over the site's outputs.

    Returns the Casts around a widened node, keyed by the operand or output that each converts.
    """
    site = replacement.site
    root = site.place(facts).producer()
    assert root is not None and root.graph is not None
    casts: dict[ir.Value, ir.Node] = {}
    sources = {
        value: _reachable(value, root.graph, names) for value in dict.fromkeys(site.operands)
    }
    if replacement.is_widened:
        for operand in sources:
            is_narrow = facts.dtype(operand) in (ops.FLOAT16, ops.BFLOAT16)
            if is_narrow and operand not in site.unwidened:
                casts[operand] = _cast(sources[operand], ops.FLOAT32)
                sources[operand] = casts[operand].outputs[0]
    operands = [sources[value] for value in site.operands]
    nodes = [*casts.values(), *replacement.make_nodes(operands, weights)]
    fused, last = fused_among(nodes), nodes[-1]
    names.assign(nodes[: nodes.index(fused)], f"{site.output.name}.input")
    if last is not fused:
        last.name = fused.outputs[0].name = names.fresh(f"{site.output.name}.moved")
        sizes = facts.shape(site.output) or [None] * len(site.output_axes)
        fused.outputs[0].dtype = replacement.output_type
        fused.outputs[0].shape = ir.Shape([sizes[axis] for axis in np.argsort(site.output_axes)])
    fused.name, fused.doc_string = root.name, root.doc_string
    fused.metadata_props.update(root.metadata_props)
    for old, result in zip(site.outputs, last.outputs, strict=True):
        new = result
        if replacement.is_widened and old not in site.unwidened:
            result.name = names.fresh(f"{old.name}.float32")
            casts[old] = _cast(result, site.dtype)
            casts[old].name = names.fresh(f"{old.name}.cast")
            nodes.append(casts[old])
            new = casts[old].outputs[0]
        substitute(old, new)
        # Other tools cannot infer past a custom node, so we state its type and shape. ONNX Runtime
        # trusts what is stated, so only proved sizes are.
        result.dtype = ops.FLOAT32
        new.dtype = facts.dtype(old) or site.dtype
        for value in {result, new}:
            if (shape := facts.shape(old)) is not None and not value.is_graph_output():
                value.shape = ir.Shape(shape)
    root.graph.insert_before(root, nodes)
    return casts


def _reachable(value: ir.Value, graph: ir.Graph, names: Names) -> ir.Value:
    """Returns the value, or an Identity of it if it comes from a Cast outside `graph`.

    ONNX Runtime drops a pair of Casts without telling a subgraph that reads their result.
    """
    producer = value.producer()
    if producer is None or producer.graph in (None, graph) or op_name(producer) != "Cast":
        return value
    assert producer.graph is not None
    copy = ir.node("Identity", [value])
    names.assign([copy], f"{value.name}.outer")
    producer.graph.insert_after(producer, copy)
    return copy.outputs[0]


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    node = ir.node("Cast", [value], {"to": int(dtype)})
    node.outputs[0].dtype = dtype
    return node
