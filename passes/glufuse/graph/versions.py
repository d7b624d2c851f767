"""A model's opset imports and IR version, read as ONNX Runtime reads them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from glufuse.graph import ops

FIRST_IR_VERSION_WITH_FUNCTIONS = 8
_FIRST_IR_VERSION_WITH_OVERRIDES = 4


def complete_imports(model: ir.Model) -> None:
    """Renames the domain "ai.onnx" to "", and adds a missing import of com.microsoft."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        imports = graph.opset_imports
        if "ai.onnx" in imports:
            renamed = {("" if name == "ai.onnx" else name): v for name, v in imports.items()}
            imports.clear()
            imports.update(renamed)
        if any(node.domain == ops.MICROSOFT for node in graph.all_nodes()):
            imports.setdefault(ops.MICROSOFT, 1)


@contextlib.contextmanager
def weights_as_constants(model: ir.Model) -> Iterator[None]:
    """Temporarily removes the initializers from the inputs of a model below IR version 4.

    Such a model lists each initializer as an input, although it is constant. From version 4 up a
    caller could override it, so it is listed again only if the version is still below 4.
    """
    listed: dict[ir.Graph, list[ir.Value]] = {}
    if model.ir_version < _FIRST_IR_VERSION_WITH_OVERRIDES:
        listed = {graph: list(graph.inputs) for graph in model.graphs()}
    for graph, inputs in listed.items():
        graph.inputs.clear()
        graph.inputs.extend(value for value in inputs if not value.is_initializer())
    try:
        yield
    finally:
        if model.ir_version < _FIRST_IR_VERSION_WITH_OVERRIDES:
            for graph, inputs in listed.items():
                graph.inputs.clear()
                graph.inputs.extend(inputs)
