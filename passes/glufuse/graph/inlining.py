"""Replacing calls of a model's functions with their bodies.

onnx_ir's own pass takes quadratic time to name the copies, lets them clash with names in
subgraphs, and renames a caller's value that a function returns unchanged.
"""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from glufuse.graph.editing import Names, subgraphs, substitute


def can_inline(model: ir.Model, function: ir.Function) -> bool:
    """Whether a function has the model's own opsets. An op's meaning can change between them."""
    imports = function.opset_imports.items()
    return all(model.opset_imports.get(domain, version) == version for domain, version in imports)


def inline(model: ir.Model, functions: Collection[ir.OperatorIdentifier]) -> None:
    """Expands the calls of these functions, and drops each that no remaining function calls."""
    chosen = {name for name in functions if can_inline(model, model.functions[name])}
    if not chosen:
        return
    calls = {
        name: {n.op_identifier() for n in model.functions[name].all_nodes()} for name in chosen
    }
    graphlib.TopologicalSorter(calls).prepare()  # raises for a function that calls itself
    _inline_in(model, model.graph, chosen, Names(model))
    pending = [function for name, function in model.functions.items() if name not in chosen]
    while pending:
        called = chosen.intersection(node.op_identifier() for node in pending.pop().all_nodes())
        chosen -= called
        pending += [model.functions[name] for name in called]
    for name in chosen:
        del model.functions[name]


def _inline_in(
    model: ir.Model, graph: ir.Graph, chosen: set[ir.OperatorIdentifier], names: Names
) -> None:
    # The loop goes on to the nodes that it inserts, and so to the calls among them.
    for call in graph:
        if call.op_identifier() not in chosen:
            for body in subgraphs(call):
                _inline_in(model, body, chosen, names)
            continue
        function = model.functions[call.op_identifier()]
        model.opset_imports.update(function.opset_imports)
        body_copy = Expansion(function, call, call.inputs, names.fresh)
        for old, new in zip(call.outputs, body_copy.outputs, strict=False):
            if old.name:
                substitute(old, new)
        graph.insert_after(call, body_copy.nodes)
        graph.remove(call, safe=True)


class Expansion:
    """A copy of a function's body that reads `inputs` and has the attributes of `call`."""

    def __init__(
        self,
        function: ir.Function,
        call: ir.Node,
        inputs: Sequence[ir.Value | None],
        rename: Callable[[str], str],
    ) -> None:
        self._call, self._rename = call, rename
        self._arguments = {
            name: a for name, a in function.attributes.items() if a.value is not None
        }
        self._arguments |= call.attributes
        self._copies: dict[ir.Value, ir.Value | None] = dict.fromkeys(function.inputs)
        self._copies.update(zip(function.inputs, inputs, strict=False))
        self.nodes = [self._node(node) for node in function]
        self.outputs: list[ir.Value] = []
        for result in function.outputs:
            output = self._copies[result]
            # Each output will take a name of the caller's, so it has to be a value of its own.
            if output is None or result in function.inputs or output in self.outputs:
                self.nodes.append(ir.node("Identity", [output], name=rename("Identity")))
                output = self.nodes[-1].outputs[0]
                output.name = rename("returned")
            self.outputs.append(output)

    def _value(self, value: ir.Value, *, declared: bool) -> ir.Value:
        copy = ir.Value(name=value.name and self._rename(value.name), const_value=value.const_value)
        if declared:  # a subgraph has to state its types
            copy.type, copy.shape = value.type, value.shape
        self._copies[value] = copy
        return copy

    def _node(self, node: ir.Node, *, nested: bool = False) -> ir.Node:
        attributes = [self._attribute(attribute) for attribute in node.attributes.values()]
        return ir.Node(
            node.domain,
            node.op_type,
            [value and self._copies.get(value, value) for value in node.inputs],
            list(filter(None, attributes)),
            overload=node.overload,
            outputs=[self._value(value, declared=nested) for value in node.outputs],
            name=self._rename(node.name or node.op_type),
            doc_string=node.doc_string,
            metadata_props={**self._call.metadata_props, **node.metadata_props},
        )

    def _attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        given: ir.Attr | None = attribute
        if attribute.is_ref():
            given = self._arguments.get(attribute.ref_attr_name or "")
        if given is None:
            return None
        value = given.value
        if given.type == ir.AttributeType.GRAPH:
            value = self._graph(value)
        elif given.type == ir.AttributeType.GRAPHS:
            value = [self._graph(graph) for graph in value]
        return ir.Attr(attribute.name, given.type, value)

    def _graph(self, graph: ir.Graph) -> ir.Graph:
        for value in dict.fromkeys([*graph.inputs, *graph.initializers.values()]):
            self._value(value, declared=True)
        nodes = [self._node(node, nested=True) for node in graph]
        inputs, outputs, initializers = (
            [self._copies.get(value) or value for value in values]
            for values in (graph.inputs, graph.outputs, graph.initializers.values())
        )
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=initializers, name=graph.name)
