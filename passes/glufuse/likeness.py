"""How far two models are the same."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable

import onnx_ir as ir

from glufuse import files, ops, versions
from glufuse.errors import reading_a_model
from glufuse.files import folders
from glufuse.fuse import fuse
from glufuse.graphs import holds_fused_nodes, values_of
from glufuse.options import Options
from glufuse.records import Origin
from glufuse.report import silent
from glufuse.rewrite.restore import restore_model
from glufuse.shapes.constants import stored_tensor


def origin_of(source: files.Loaded) -> Origin:
    assert source.path is not None
    content = hashlib.sha256()
    for path in (source.path, *sorted(source.data_files)):
        with path.open("rb") as file:
            content.update(hashlib.file_digest(file, "sha256").digest())
    place = hashlib.sha256(os.fsencode(folders.entry(source.path)))
    return Origin(place.hexdigest(), content.hexdigest())


@reading_a_model()
def holds_same_weights(source: ir.Model, optimized: ir.Model, options: Options | None) -> bool:
    """Whether each weight of `optimized` is the source's, as it is or as these options pack it."""
    if _interface(source) != _interface(optimized):
        return False
    unmatched = _weights(optimized) - _weights(source)
    if unmatched and options:
        fuse(source, options)
        unmatched -= _weights(source)
    return not unmatched


def _interface(model: ir.Model) -> object:
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    return [(value.name, value.type, str(value.shape)) for value in inputs], _names(
        model.graph.outputs
    )


def _weights(model: ir.Model) -> set[object]:
    """Integers of 64 bits are shapes and axes, of which the pass adds its own."""
    graphs = list(model.graphs())
    for (domain, _, _), function in model.functions.items():
        if domain != ops.DOMAIN:
            graphs += [function.graph, *function.subgraphs()]
    tensors = (stored_tensor(value) for graph in graphs for value in values_of(graph))
    return {
        _digest(tensor)
        for tensor in tensors
        if tensor is not None and tensor.dtype != ir.DataType.INT64
    }


@reading_a_model()
def is_plain_copy(source: ir.Model, plain: ir.Model) -> bool:
    """Whether `plain` could be made again: it is the source, or what `restore` makes of it."""
    if holds_fused_nodes(source):
        restore_model(source, silent)
    return _contents(source) == _contents(plain)


def _contents(model: ir.Model) -> object:
    """All but its values' types, of which the pass may state more."""
    versions.complete_imports(model)
    functions = {name: _structure(function.graph) for name, function in model.functions.items()}
    defaults = {name: _attributes(function) for name, function in model.functions.items()}
    return _structure(model.graph), functions, defaults, model.metadata_props, model.doc_string


def _structure(graph: ir.Graph) -> object:
    nodes = frozenset(
        (node.op_identifier(), _names(node.inputs), _names(node.outputs), _attributes(node))
        for node in graph
    )
    stored = frozenset((name, _digest(x.const_value)) for name, x in graph.initializers.items())
    imports = frozenset(graph.opset_imports.items())
    return _names(graph.inputs), _names(graph.outputs), nodes, stored, imports


def _names(values: Iterable[ir.Value | None]) -> object:
    """With their places, since saving drops the omitted ones at the end."""
    return tuple((place, x.name) for place, x in enumerate(values) if x and x.name)


def _attributes(owner: ir.Node | ir.Function) -> object:
    found: set[object] = set()
    for name, attribute in owner.attributes.items():
        if attribute.value is None:  # the caller's
            found.add((name, attribute.ref_attr_name, None))
        elif attribute.type == ir.AttributeType.GRAPH:
            found.add((name, _structure(attribute.value)))
        elif attribute.type == ir.AttributeType.TENSOR:
            found.add((name, _digest(attribute.value)))
        else:
            found.add(ir.serde.serialize_attribute(attribute).SerializeToString())
    return frozenset(found)


def _digest(tensor: ir.TensorProtocol | None) -> object:
    if tensor is None:
        return None
    is_text = tensor.dtype == ir.DataType.STRING
    data = repr(tensor.numpy().tolist()).encode() if is_text else tensor.tobytes()
    return tensor.dtype, tensor.shape.numpy(), hashlib.sha256(data).digest()
