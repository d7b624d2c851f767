"""Loading a model. Each way in which a file can be wrong ends in one line that names it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from glufuse.errors import GlufuseError, reading_a_model
from glufuse.files import locks, paths, protos, structure
from glufuse.files.tensors import LFS_POINTER, locate, map_tensors

# (offset, bytes): what people mistake for an ONNX file.
_OTHER_FORMATS = {
    (0, LFS_POINTER): "a Git LFS pointer; fetch the model with 'git lfs pull'",
    (0, b"PK\x03\x04"): "a zip archive, such as a PyTorch checkpoint; export it to ONNX first",
    (0, b"\x80"): "a pickle, such as a PyTorch checkpoint; export it to ONNX first",
    (0, b"GGUF"): "a GGUF file, not an ONNX model",
    (4, b"ORTM"): "in ONNX Runtime's .ort format; use the .onnx file that it was made from",
    (8, b'{"'): "a safetensors checkpoint; export it to ONNX first",
}


@dataclass(frozen=True)
class Loaded:
    model: ir.Model
    path: Path | None
    data_files: frozenset[Path]  # their directory entries, which may be symlinks


@reading_a_model()
def load(path: Path, data_folder: Path | None = None) -> Loaded:
    """Loads a model, whose data files are beside it unless `data_folder` is given."""
    folder = Path(os.path.realpath(data_folder or path.parent))
    with locks.locked(folder, exclusive=False):
        try:
            is_text = path.suffix.lower() == ".onnxtxt"
            proto = _parse_text(path) if is_text else _parse(path.read_bytes(), f"'{path}'")
        except OSError as error:
            raise GlufuseError(f"cannot read '{path}': {error.strerror}") from error
        return _finish(proto, path, folder)


@reading_a_model()
def load_bytes(data: bytes, data_folder: Path | None) -> Loaded:
    return _finish(_parse(data, "the model"), None, (data_folder or Path()).resolve())


def linked_folders(path: Path | None, folder: Path) -> list[Path]:
    """Returns the folders into which a data file's symlink may lead.

    Those are the data's own folder, the folders that the model's symlinks lead to, and the blobs of
    a Hugging Face cache. Such a cache has <repository>/snapshots and <repository>/blobs, and may
    share one more blobs folder between its repositories.
    """
    allowed = [folder, *(link.parent for link in (paths.link_chain(path) if path else ()))]
    for snapshots in (parent for parent in folder.parents if parent.name == "snapshots"):
        allowed += [(root / "blobs").resolve() for root in snapshots.parents[:2]]
    return allowed


def _parse(data: bytes, label: str) -> onnx.ModelProto:
    if not data:
        raise GlufuseError(f"{label} is empty")
    problem = "not an ONNX model, or it is cut short"
    try:
        proto = onnx.load_from_string(data)
        if proto.HasField("graph") and proto.opset_import:
            return proto
    except DecodeError as error:
        if "depth" in str(error).lower():
            problem = f"nested more than {structure.MAX_NESTING} levels deep"
    for (offset, mark), description in _OTHER_FORMATS.items():
        if data.startswith(mark, offset):
            problem = description
    raise GlufuseError(f"{label} is {problem}")


def _parse_text(path: Path) -> onnx.ModelProto:
    try:
        return onnx.parser.parse_model(path.read_text("utf-8-sig"))
    except onnx.parser.ParseError as error:
        place = error.args[0].decode().splitlines()[0]
        raise GlufuseError(f"'{path}' is not ONNX text: {place}") from error


def _is_whole(tensor: ir.TensorProtocol) -> bool:
    try:
        return tensor.dtype == ir.DataType.STRING or len(tensor.tobytes()) == tensor.nbytes
    except (TypeError, ValueError):  # of no known type
        return False


def _finish(proto: onnx.ModelProto, path: Path | None, folder: Path) -> Loaded:
    structure.require_supported(proto)
    protos.hide_sparse_attributes(proto)
    model = ir.from_proto(proto)
    data_files: set[Path] = set()
    allowed, unattached = linked_folders(path, folder), len(protos.locations(proto))

    def attach(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        nonlocal unattached
        if isinstance(tensor, ir.ExternalTensor):
            unattached -= 1
            if tensor.size == 0:  # which needs no file
                return ir.tensor(
                    np.zeros(tensor.shape.numpy(), tensor.dtype.numpy()), name=tensor.name
                )
            stored = locate(tensor, folder, allowed)
            data_files.add(paths.entry(folder / tensor.location))
            return stored
        if not _is_whole(tensor):
            raise GlufuseError(f"tensor '{tensor.name}' does not hold the values that it declares")
        return tensor

    map_tensors(model, attach)
    if unattached > 0:  # they would point into the new data file with their old offsets
        raise GlufuseError(
            "the model has external data in a function's default or a list of tensors, "
            "which glufuse cannot keep"
        )
    structure.sort(model)
    return Loaded(model, path, frozenset(data_files))
