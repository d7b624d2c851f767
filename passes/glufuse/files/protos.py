"""What is done to a model as protobuf, before onnx_ir reads it or after it has written it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx

from glufuse.errors import GlufuseError

_SPARSE_TYPES = (onnx.AttributeProto.SPARSE_TENSOR, onnx.AttributeProto.SPARSE_TENSORS)
_HIDDEN = b"glufuse.sparse:"


def _attributes(model: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.AttributeProto]:
        for attribute in (attribute for node in nodes for attribute in node.attribute):
            yield attribute
            for graph in graphs_of(attribute):
                yield from walk(graph.node)

    yield from walk(model.graph.node)
    for function in model.functions:
        yield from function.attribute_proto
        yield from walk(function.node)


def graphs_of(attribute: onnx.AttributeProto) -> Iterable[onnx.GraphProto]:
    return [attribute.g] if attribute.HasField("g") else attribute.graphs


def locations(model: onnx.ModelProto) -> list[onnx.StringStringEntryProto]:
    """Returns the `location` entries of the model's external tensors, which name data files."""
    tensors = list(model.graph.initializer)
    for attribute in _attributes(model):
        tensors += [attribute.t, *attribute.tensors]
        for graph in graphs_of(attribute):
            tensors += graph.initializer
    external = (tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL)
    return [
        entry for tensor in external for entry in tensor.external_data if entry.key == "location"
    ]


def hide_sparse_attributes(model: onnx.ModelProto) -> None:
    """Encodes sparse tensor attributes as strings, since onnx_ir cannot hold them."""
    for attribute in _attributes(model):
        if attribute.type not in _SPARSE_TYPES or attribute.ref_attr_name:
            continue
        for sparse in (attribute.sparse_tensor, *attribute.sparse_tensors):
            if sparse.values.external_data or sparse.indices.external_data:
                raise GlufuseError("the model has external sparse data, which glufuse cannot keep")
        text = _HIDDEN + attribute.SerializeToString().hex().encode()
        attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, text))


def reveal_sparse_attributes(model: onnx.ModelProto) -> None:
    for attribute in _attributes(model):
        if attribute.s.startswith(_HIDDEN):
            name, text = attribute.name, attribute.s.removeprefix(_HIDDEN)
            attribute.ParseFromString(bytes.fromhex(text.decode()))
            attribute.name = name  # which inlining may have changed
