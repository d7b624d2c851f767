"""How far two models are the same."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable

import onnx_ir as ir

from glufuse import files
from glufuse.errors import GlufuseError, reading_a_model
from glufuse.families import FAMILIES
from glufuse.files import paths
from glufuse.fuse import fuse
from glufuse.fusion.options import Options
from glufuse.fusion.restoring import restore_model
from glufuse.graph import ops, versions
from glufuse.graph.editing import holds_fused_nodes, op_name, subgraphs
from glufuse.graph.shapes.constants import stored_tensor
from glufuse.progress import silent


def place_of(source: files.Loaded) -> str:
    """Returns a digest of the model's path."""
    assert source.path is not None
    return hashlib.sha256(os.fsencode(paths.entry(source.path))).hexdigest()


def content_of(source: files.Loaded) -> str:
    """Returns a digest of the model's file and its data files."""
    content = hashlib.sha256()
    for path in filter(None, [source.path, *sorted(source.data_files)]):
        try:
            with path.open("rb") as file:
                content.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise GlufuseError(f"cannot read '{path}': {error.strerror}") from error
    return content.hexdigest()


@reading_a_model()
def holds_same_weights(source: ir.Model, optimized: ir.Model, options: Options | None) -> bool:
    """Whether each part of `optimized` is in the source, as it is or as these options fuse it."""
    versions.complete_imports(source)
    unmatched = _parts(optimized) - _parts(source)
    if unmatched and options:
        fuse(source, options)
        unmatched -= _parts(source)
    return not unmatched


def _parts(model: ir.Model) -> set[object]:
    """Returns a model's inputs, stored tensors and nodes, whose attributes may be weights too."""
    parts = _inputs(model)
    graphs = list(model.graphs())
    for (domain, _, _), function in model.functions.items():
        if domain != ops.DOMAIN:
            graphs += [function.graph, *function.subgraphs()]
            parts.add((function.identifier(), _attributes(function)))
    for graph in graphs:
        parts.update((name, _digest(x.const_value)) for name, x in graph.initializers.items())
        for node in graph:
            attributes = None if subgraphs(node) else _attributes(node)
            parts.add((node.op_identifier(), attributes, _operands(node)))
    return parts


def _inputs(model: ir.Model) -> set[object]:
    return {(x.name, str(x.type), str(x.shape)) for x in model.graph.inputs}


def _operands(node: ir.Node) -> object:
    """Returns the names of the constants that a node reads or gives.

    Other names are left out, since they differ between releases of glufuse.
    """
    values = node.outputs if op_name(node) == "Constant" else node.inputs
    return _names(x if x and stored_tensor(x) is not None else None for x in values)


@reading_a_model()
def is_plain_copy(source: ir.Model, plain: ir.Model) -> bool:
    """Whether `plain` could be made again: it is the source, or what `restore` makes of it."""
    if holds_fused_nodes(source):
        restore_model(source, FAMILIES, silent)
    return _contents(source) == _contents(plain)


def _contents(model: ir.Model) -> object:
    """Returns a comparable form of a whole model, without the types of its computed values.

    The pass may have declared more of those.
    """
    versions.complete_imports(model)
    functions = {name: _structure(function.graph) for name, function in model.functions.items()}
    defaults = {name: _attributes(function) for name, function in model.functions.items()}
    notes = model.metadata_props, model.doc_string
    return _inputs(model), _structure(model.graph), functions, defaults, notes


def _structure(graph: ir.Graph) -> object:
    nodes = frozenset(
        (node.op_identifier(), _names(node.inputs), _names(node.outputs), _attributes(node))
        for node in graph
    )
    stored = frozenset((name, _digest(x.const_value)) for name, x in graph.initializers.items())
    imports = frozenset(graph.opset_imports.items())
    return _names(graph.inputs), _names(graph.outputs), nodes, stored, imports


def _names(values: Iterable[ir.Value | None]) -> object:
    """Returns the values' names with their indices, since saving drops omitted ones at the end."""
    return tuple((place, x.name) for place, x in enumerate(values) if x and x.name)


def _attributes(owner: ir.Node | ir.Function) -> object:
    found: set[object] = set()
    for name, attribute in owner.attributes.items():
        if attribute.value is None:  # it refers to an attribute of the calling node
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
