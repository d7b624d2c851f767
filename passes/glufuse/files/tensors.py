"""Where a model keeps its tensors, and tensors that stay in their data file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import onnx_ir as ir

from glufuse.errors import GlufuseError
from glufuse.graph.shapes.known import Array

LFS_POINTER = b"version https://git-lfs"
_PIECE = 1 << 24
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
    """An external tensor that is read from its file on each use.

    The base class maps the whole file, which would count against a memory limit.
    """

    stamp: tuple[int, ...]  # the file's inode, size and mtime when the model was read

    def numpy(self) -> Array:
        if self.dtype.bitwidth < 8:
            packed = np.frombuffer(self.tobytes(), np.uint8)
            return ir.PackedTensor(packed, self.dtype, shape=self.shape).numpy()
        with self._open() as file:
            return np.fromfile(file, self.dtype.numpy(), self.size).reshape(self.shape.numpy())

    def read_runs(self, starts: Sequence[int], length: int) -> Array:
        """Returns a matrix with a row for each start, of the `length` elements from there on."""
        runs = np.empty((len(starts), length), self.dtype.numpy())
        with self._open() as file:
            origin = file.tell()
            for start, run in zip(starts, runs.view(np.uint8), strict=True):
                file.seek(origin + start * runs.itemsize)
                run[:] = np.frombuffer(file.read(run.size), np.uint8)
        return runs

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        with self._open() as file:
            return file.read(self.nbytes)

    def tofile(self, file: BinaryIO) -> None:
        with self._open() as source:
            for done in range(0, self.nbytes, _PIECE):
                file.write(source.read(min(_PIECE, self.nbytes - done)))

    @contextlib.contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        """Opens the data file at this tensor, and raises if the file has changed.

        Another process may have saved a model under the same names, with other offsets.
        """
        try:
            file = Path(self.path).open("rb")  # noqa: SIM115
        except OSError as error:
            raise GlufuseError(f"cannot read '{self.path}': {error.strerror}") from error
        with file:
            if _stamp(os.fstat(file.fileno())) != self.stamp:
                raise GlufuseError(f"'{self.path}' changed while the model was being read")
            file.seek(self.offset or 0)
            yield file


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def locate(tensor: ir.ExternalTensor, folder: Path, linked: Sequence[Path]) -> StoredTensor:
    """Find a tensor's data, and refuse what is missing, short or outside the model's folder.

    A symlink may lead into one of the `linked` folders.
    """
    location = os.fspath(tensor.location)
    outside = GlufuseError(f"the data path '{location}' leaves the model's folder")
    if "\0" in location or not Path(os.path.normpath(folder / location)).is_relative_to(folder):
        raise outside
    path = Path(os.path.realpath(folder / location))
    if not any(map(path.is_relative_to, linked)):
        raise outside
    if not path.is_file():
        raise GlufuseError(f"the data file '{location}' is missing")
    # ONNX Runtime takes a length of 0 to mean that none is given.
    if tensor.length not in (None, 0, tensor.nbytes) or (tensor.offset or 0) < 0:
        raise GlufuseError(f"the offset or length of tensor '{tensor.name}' does not fit its shape")
    status = path.stat()
    size, needed = status.st_size, (tensor.offset or 0) + tensor.nbytes
    if size < needed:
        with path.open("rb") as file:
            hint = "; it is a Git LFS pointer" if file.read(64).startswith(LFS_POINTER) else ""
        raise GlufuseError(
            f"the data file '{location}' is too short: it has {size} bytes, "
            f"and tensor '{tensor.name}' needs {needed}{hint}"
        )
    stored = moved(tensor, StoredTensor, str(path), tensor.offset or 0)
    stored.stamp = _stamp(status)
    return stored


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
