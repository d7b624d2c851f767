"""Refusing graphs that are cyclic, recursive or too deep, or have parts that we would lose."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir

from glufuse.errors import GlufuseError
from glufuse.files.protos import graphs_of

# Subgraphs and function calls together. Protobuf itself stops at about 32 subgraphs.
MAX_NESTING = 30
# A few functions that each call the next twice can stand for more nodes than memory holds.
MAX_INLINED_NODES = 2_000_000

_Name = tuple[str, str, str]


def require_supported(model: onnx.ModelProto) -> None:
    if model.training_info:
        raise GlufuseError("the model has training information, which glufuse cannot keep")
    bodies = {(f.domain, f.name, f.overload): list(_walk(f.node, 0)) for f in model.functions}
    calls = {name: {_name(n) for n, _ in body} & bodies.keys() for name, body in bodies.items()}
    measures: dict[_Name, tuple[int, int]] = {}

    def measure(nodes: Iterable[tuple[onnx.NodeProto, int]]) -> tuple[int, int]:
        """The depth and the number of nodes, with all calls expanded."""
        deepest = count = 0
        for node, depth in nodes:
            inner_depth, inner_count = measures.get(_name(node), (-1, 0))
            deepest, count = max(deepest, depth + 1 + inner_depth), count + 1 + inner_count
        if deepest > MAX_NESTING:
            raise GlufuseError(f"the model is nested more than {MAX_NESTING} levels deep")
        return deepest, count

    try:
        for name in graphlib.TopologicalSorter(calls).static_order():
            measures[name] = measure(bodies[name])
    except graphlib.CycleError as error:
        raise GlufuseError(f"function '{error.args[1][0][1]}' is recursive") from error
    count = measure(_walk_graph(model.graph, 0))[1]
    if bodies and count > MAX_INLINED_NODES:
        raise GlufuseError(f"the model's functions expand to more than {MAX_INLINED_NODES:,} nodes")


def _name(node: onnx.NodeProto) -> _Name:
    return node.domain, node.op_type, node.overload


def _walk_graph(graph: onnx.GraphProto, depth: int) -> Iterator[tuple[onnx.NodeProto, int]]:
    if graph.sparse_initializer:
        raise GlufuseError("the model has sparse initializers, which glufuse cannot keep")
    return _walk(graph.node, depth)


def _walk(nodes: Iterable[onnx.NodeProto], depth: int) -> Iterator[tuple[onnx.NodeProto, int]]:
    for node in nodes:
        yield node, depth
        for attribute in node.attribute:
            for graph in graphs_of(attribute):
                yield from _walk_graph(graph, depth + 1)


def sort(model: ir.Model) -> None:
    """Put producers before their readers, as ONNX asks but ONNX Runtime does not."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for value in (output for inner in (graph, *graph.subgraphs()) for output in inner.outputs):
            _require_defined(value)
        seen: set[ir.Node] = set()
        in_order = True
        for node in graph.all_nodes():
            for value in filter(None, node.inputs):
                _require_defined(value)
                in_order &= value.producer() is None or value.producer() in seen
            seen.add(node)
        if not in_order:
            try:
                graph.sort()
            except ValueError as error:
                raise GlufuseError("the graph has a cycle") from error


def _require_defined(value: ir.Value) -> None:
    if value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
        raise GlufuseError(f"the graph reads '{value.name}', which nothing defines")
