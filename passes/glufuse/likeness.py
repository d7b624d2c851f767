"""How far two models are the same."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import onnx_ir as ir

from glufuse import versions
from glufuse.errors import reading_a_model
from glufuse.graphs import holds_fused_nodes
from glufuse.report import silent
from glufuse.rewrite.restore import restore_model


def have_one_interface(first: ir.Model, second: ir.Model) -> bool:
    """Fusing changes the weights' layout, so only this can tell two optimized models apart."""
    ours, theirs = _interface(first), _interface(second)
    if [value.name for value in ours] != [value.name for value in theirs]:
        return False
    for one, other in zip(ours, theirs, strict=True):
        # The pass may state what the original left out.
        if one.dtype and other.dtype and one.type != other.type:
            return False
        if None not in (one.shape, other.shape) and str(one.shape) != str(other.shape):
            return False
    return True


def _interface(model: ir.Model) -> list[ir.Value]:
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    return [*inputs, *model.graph.outputs]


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
