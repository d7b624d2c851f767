"""Small graph operations that matching, rewriting and file handling share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    graphs: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            graphs.append(attribute.as_graph())
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            graphs.extend(attribute.as_graphs())
    return graphs


def values_of(graph: ir.Graph) -> Iterator[ir.Value]:
    yield from graph.inputs
    yield from graph.initializers.values()
    for node in graph:
        yield from node.outputs


def count_nodes(model: ir.Model) -> int:
    return sum(1 for _ in model.graph.all_nodes())


def can_inline(model: ir.Model, function: ir.Function) -> bool:
    """An op can change its meaning between opsets, so a body must have the model's own."""
    imports = function.opset_imports.items()
    return all(model.opset_imports.get(domain, version) == version for domain, version in imports)


def inline(model: ir.Model, functions: set[ir.OperatorIdentifier]) -> None:
    def chosen(function: ir.Function) -> bool:
        return function.identifier() in functions and can_inline(model, function)

    # The inliner does not know the names inside subgraphs that it has yet to reach.
    if functions and InlinePass(chosen)(model).modified and any(model.graph.subgraphs()):
        NameFixPass()(model)


def substitute(old: ir.Value, new: ir.Value) -> None:
    """Make `new` take the place and the name of `old`."""
    new.name, new.doc_string = old.name, old.doc_string
    new.type, new.shape = old.type, old.shape
    new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def remove_unused(model: ir.Model, suspects: Iterable[ir.Value]) -> None:
    """Remove these values' producers if nothing reads them, and so on upstream.

    Whatever was unused before is not ours to remove.
    """
    suspected = set(suspects)

    def unused(value: ir.Value) -> bool:
        return not value.uses() and not value.is_graph_output()

    for node in reversed(list(model.graph.all_nodes())):
        if not suspected.isdisjoint(node.outputs) and all(map(unused, node.outputs)):
            suspected.update(filter(None, node.inputs))
            assert node.graph is not None
            node.graph.remove(node, safe=True)
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if value in suspected and unused(value) and not value.is_graph_input():
                del graph.initializers[name]


class Names:
    """Hands out names that nothing in the model has."""

    def __init__(self, model: ir.Model) -> None:
        self._taken = {value.name for graph in model.graphs() for value in values_of(graph)}
        self._taken |= {node.name for node in model.graph.all_nodes()}

    def fresh(self, wanted: str) -> str:
        name, attempt = wanted, 1
        while name in self._taken:
            attempt += 1
            name = f"{wanted}_{attempt}"
        self._taken.add(name)
        return name
