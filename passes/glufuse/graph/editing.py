"""Small graph operations that matching, rewriting and file handling share."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from glufuse.graph import ops


def op_name(node: ir.Node | None) -> str:
    """A standard op's type, or "domain.Type" for any other."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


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


def holds_fused_nodes(model: ir.Model) -> bool:
    return any(node.domain == ops.DOMAIN for node in model.graph.all_nodes())


def constant_names(model: ir.Model) -> list[str]:
    """Returns the names of the initializers and of the outputs of Constant nodes.

    ONNX Runtime turns a Constant into an initializer, which its options can then replace.
    """
    names = [name for graph in model.graphs() for name in graph.initializers]
    constants = (node for node in model.graph.all_nodes() if op_name(node) == "Constant")
    names += [output.name for node in constants for output in node.outputs if output.name]
    return list(dict.fromkeys(names))


def substitute(old: ir.Value, new: ir.Value) -> None:
    """Make `new` take the place and the name of `old`."""
    new.name, new.doc_string = old.name, old.doc_string
    new.type, new.shape = old.type, old.shape
    new.metadata_props.update(old.metadata_props)
    # onnx_ir's own search of the outputs is slow enough to show on a graph with thousands.
    while old.is_graph_output() and old.graph is not None:
        old.graph.outputs[old.graph.outputs.index(old)] = new
    old.replace_all_uses_with(new)


def turn_into_copy(node: ir.Node, source: ir.Value) -> None:
    node.domain, node.op_type = "", "Identity"
    node.attributes.clear()
    node.replace_input_with(0, source)


def bypass(node: ir.Node, source: ir.Value) -> None:
    """Let a node's readers read `source` instead.

    A node that gives a graph's output becomes an Identity of `source`.
    """
    if node.outputs[0].is_graph_output():
        turn_into_copy(node, source)
    else:
        node.outputs[0].replace_all_uses_with(source)


def detach(node: ir.Node) -> None:
    """Clears a node's inputs, so that it no longer counts as a reader of their values."""
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)


def remove_unused(model: ir.Model, suspects: Iterable[ir.Value]) -> None:
    """Remove these values' producers if nothing reads them, and so on upstream.

    Whatever was unused before is not ours to remove.
    """
    suspected = set(suspects)
    if not suspected:
        return

    def unused(value: ir.Value) -> bool:
        return not value.uses() and not value.is_graph_output()

    dead: dict[ir.Graph | None, list[ir.Node]] = defaultdict(list)
    for node in reversed(list(model.graph.all_nodes())):
        if not suspected.isdisjoint(node.outputs) and all(map(unused, node.outputs)):
            suspected.update(filter(None, node.inputs))
            dead[node.graph].append(node)
            detach(node)
    for graph in list(model.graphs()):
        graph.remove(dead[graph])
        for name, value in list(graph.initializers.items()):
            if value in suspected and unused(value) and not value.is_graph_input():
                del graph.initializers[name]


class Names:
    """Hands out names that nothing in the model has."""

    def __init__(self, model: ir.Model) -> None:
        self._taken = {value.name for graph in model.graphs() for value in values_of(graph)}
        self._taken |= {node.name for node in model.graph.all_nodes()}
        self._attempts: Counter[str] = Counter()

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._attempts[wanted] += 1
            name = f"{wanted}_{self._attempts[wanted] + 1}"
        self._taken.add(name)
        return name

    def assign(self, nodes: Iterable[ir.Node], wanted: str) -> None:
        """Give each new node and its first output the same fresh name, based on `wanted`."""
        for node in nodes:
            node.name = node.outputs[0].name = self.fresh(wanted)
            for output in node.outputs[1:]:
                output.name = self.fresh(wanted)
