"""Types and shapes of a model's values, inferred on a copy so that the model stays as it is.

The inference library assumes that two symbolic sizes which meet are equal, so equal names mean
only that a broadcast is not expected; the kernels broadcast if one happens. Static sizes are
relied on, so those that the library guesses around control flow are dropped here.
"""

from __future__ import annotations

import contextlib

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, registry

from glufuse import ops
from glufuse.graphs import inline, subgraphs, values_of
from glufuse.match.constants import constant_attribute
from glufuse.match.sites import Dims

Inferred = dict[ir.Value, tuple[ir.DataType | None, Dims | None]]


def infer(model: ir.Model) -> Inferred:
    shadow = model.clone()
    pairs = list(zip(model.graphs(), shadow.graphs(), strict=True))
    inline(shadow, set(shadow.functions))
    registry.collect()
    context = ShapeInferenceContext(shadow.opset_imports)
    context.reserve_symbol_names(dimension_names(shadow))
    _infer_graph(context, shadow.graph)
    inferred: Inferred = {}
    for graph, copy in pairs:
        copies = {value.name: value for value in values_of(copy)}
        for value in values_of(graph):
            known = copies.get(value.name, value)
            is_tensor = isinstance(known.type, ir.TensorType)
            dims = None if known.shape is None else tuple(known.shape)
            inferred[value] = (known.dtype, dims) if is_tensor else (None, None)
    return inferred


def dimension_names(model: ir.Model) -> set[str]:
    shapes = (value.shape or () for graph in model.graphs() for value in values_of(graph))
    dims = (dim for shape in shapes for dim in shape if isinstance(dim, ir.SymbolicDim))
    return {dim.value for dim in dims if dim.value}


def _infer_graph(context: ShapeInferenceContext, graph: ir.Graph) -> None:
    for value in graph.initializers.values():
        if value.is_graph_input():
            value.const_value = None  # the caller can override it
        elif value.const_value is not None:
            value.shape = value.const_value.shape  # type: ignore[assignment]
    for node in graph:
        for value in filter(None, node.inputs):
            context.name_anonymous_dims(value)
        _bind_body_inputs(node)
        for body in subgraphs(node):
            for value in body.inputs:
                context.name_anonymous_dims(value)
            _infer_graph(context, body)
        _infer_node(context, node)


def _infer_node(context: ShapeInferenceContext, node: ir.Node) -> None:
    rule = registry.get(node.domain, node.op_type, version=context.get_opset_version(node.domain))
    if shared := constant_attribute(node):
        # The library renames the tensors that it reads, and the copy shares them with the model.
        own = ir.LazyTensor(lambda: shared, shared.dtype, ir.Shape(shared.shape.numpy()))
        node.attributes["value"] = ir.AttrTensor("value", own)
    declared = [output.shape for output in node.outputs]
    # A node that the library cannot follow only leaves its own outputs unknown.
    with contextlib.suppress(Exception):
        if rule:
            rule(context, node)
    if node.domain == "" and not _control_flow_is_settled(node):
        for output, shape in zip(node.outputs, declared, strict=True):
            output.shape = shape
    if node.outputs:
        _take_type_from_inputs(node)


def _take_type_from_inputs(node: ir.Node) -> None:
    """Recover the type after an unknown op, from a weight or a constant."""
    if node.domain == ops.BLOCKED_LAYOUT:
        node.outputs[0].dtype = ops.FLOAT32
    elif node.domain == "" and node.op_type in ("Add", "Conv", "Gemm", "MatMul", "Mul"):
        operands = [value for value in node.inputs if value]
        dtype = next((value.dtype for value in operands if value.dtype), None)
        for value in (*operands, node.outputs[0]):
            if dtype and value.dtype is None:
                value.dtype = dtype


def _bind_body_inputs(node: ir.Node) -> None:
    if node.domain != "" or node.op_type not in ("Loop", "Scan"):
        return
    scanned = node.attributes.get_int("num_scan_inputs", 0)
    axes = node.attributes.get_ints("scan_input_axes") or [0] * scanned
    dropped = dict(enumerate(axes, len(node.inputs) - scanned))
    for body in subgraphs(node):
        for index, (outer, inner) in enumerate(zip(node.inputs, body.inputs, strict=False)):
            if outer is None or not isinstance(outer.type, ir.TensorType):
                continue
            inner.type = inner.type or outer.type
            if inner.shape is None and outer.shape is not None:
                dims = list(outer.shape)
                if index in dropped and dims:
                    del dims[dropped[index] % len(dims)]
                inner.shape = ir.Shape(dims)
                inner.meta["guessed"] = True


def _control_flow_is_settled(node: ir.Node) -> bool:
    """Whether the shapes of a node's outputs hold on every path and in every iteration."""
    bodies = subgraphs(node)
    if node.op_type == "If":
        return all(output.shape is not None for body in bodies for output in body.outputs)
    if node.op_type != "Loop" or not bodies:
        return True
    carried = zip(bodies[0].inputs[2:], bodies[0].outputs[1:], strict=False)
    changing = [start for start, end in carried if start.shape != end.shape]
    if any(start.meta.get("guessed") for start in changing):
        for graph in (bodies[0], *bodies[0].subgraphs()):
            for value in values_of(graph):
                value.shape = None
    return not changing
