"""Where a model keeps its tensors, and tensors that stay in their data file."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from glufuse.errors import GlufuseError
from glufuse.match.sites import Array

LFS_POINTER = b"version https://git-lfs"
_Kind = TypeVar("_Kind", bound=ir.ExternalTensor)


def map_tensors(model: ir.Model, change: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    """Replace every initializer and tensor attribute, also in subgraphs and functions."""
    functions = [graph for f in model.functions.values() for graph in (f.graph, *f.subgraphs())]
    for graph in (*model.graphs(), *functions):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = change(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    tensor = change(attribute.as_tensor())
                    node.attributes[name] = ir.AttrTensor(name, tensor, attribute.doc_string)


class StoredTensor(ir.ExternalTensor):
    """Read on each use. Its base class maps the whole file, which a memory limit would count."""

    def numpy(self) -> Array:
        if self.dtype.bitwidth < 8:
            packed = np.frombuffer(self.tobytes(), np.uint8)
            return ir.PackedTensor(packed, self.dtype, shape=self.shape).numpy()
        array = np.fromfile(self.path, self.dtype.numpy(), self.size, offset=self.offset or 0)
        return array.reshape(self.shape.numpy())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        return np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset or 0).tobytes()


def locate(tensor: ir.ExternalTensor, folder: Path, real_folder: Path) -> StoredTensor:
    """Find a tensor's data, and refuse what is missing, short or outside the model's folder.

    A symlink may lead to `real_folder`, where the model's own leads: a Hugging Face cache is so.
    """
    location = os.fspath(tensor.location)
    outside = GlufuseError(f"the data path '{location}' leaves the model's folder")
    if "\0" in location or not Path(os.path.normpath(folder / location)).is_relative_to(folder):
        raise outside
    path = Path(os.path.realpath(folder / location))
    if not (path.is_relative_to(folder.resolve()) or path.is_relative_to(real_folder)):
        raise outside
    if not path.is_file():
        raise GlufuseError(f"the data file '{location}' is missing")
    if tensor.length not in (None, tensor.nbytes) or (tensor.offset or 0) < 0:
        raise GlufuseError(f"the offset or length of tensor '{tensor.name}' does not fit its shape")
    size, needed = path.stat().st_size, (tensor.offset or 0) + tensor.nbytes
    if size < needed:
        with path.open("rb") as file:
            hint = "; it is a Git LFS pointer" if file.read(64).startswith(LFS_POINTER) else ""
        raise GlufuseError(
            f"the data file '{location}' is too short: it has {size} bytes, "
            f"and tensor '{tensor.name}' needs {needed}{hint}"
        )
    return moved(tensor, StoredTensor, str(path), tensor.offset or 0)


def moved(tensor: ir.TensorProtocol, kind: type[_Kind], location: str, offset: int) -> _Kind:
    return kind(
        location,
        offset,
        tensor.nbytes,
        tensor.dtype,
        shape=ir.Shape(tensor.shape.numpy()),
        name=tensor.name or "",
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
    )
