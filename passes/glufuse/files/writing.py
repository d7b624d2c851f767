"""Saving a model atomically, one tensor in memory at a time.

Two files cannot be replaced in one step. So a data file is named after its content and never
overwritten, and renaming the model file is the one step that switches to the new output.
"""

from __future__ import annotations

import contextlib
import copy
import glob
import hashlib
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir
from google.protobuf.message import Message

from glufuse.errors import GlufuseError, reading_a_model
from glufuse.files.reading import Loaded
from glufuse.files.tensors import map_tensors, moved
from glufuse.report import Progress, silent

# Protobuf stops at 2 GiB; the rest is room for the graph itself.
_MOST_INLINE_BYTES = 2**31 - 2**26
# Shape inference reads small tensors, and cannot if they are external.
_LEAST_LARGE_BYTES = 1024
# ONNX Runtime maps a data file, so this aligns the weights in memory too.
_ALIGNMENT = 4096
_DIGEST_LENGTH = 12

_Piece = bytes | ir.TensorProtocol


def require_writable(path: Path) -> None:
    """Fail before the work rather than after it."""
    if path.is_dir():
        raise GlufuseError(f"cannot write '{path}': it is a folder")
    if path.exists() and not path.is_file():
        raise GlufuseError(f"cannot write '{path}': it is not a regular file")
    if not path.parent.is_dir():
        raise GlufuseError(f"cannot write '{path}': its folder does not exist")


def save_like(source: Loaded, model: ir.Model, path: Path, progress: Progress) -> list[str]:
    """Save with weights inline or external as the source had them. Returns warnings."""
    onto_source = source.path is not None and _entry(source.path) == _entry(path)
    data = save(model, path, external=bool(source.data_files), progress=progress)
    pattern = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{{_DIGEST_LENGTH}}}\.data")
    for earlier in path.parent.glob(f"{glob.escape(path.name)}.*.data"):
        in_use = earlier == data or (earlier.resolve() in source.data_files and not onto_source)
        if pattern.fullmatch(earlier.name) and not in_use:
            earlier.unlink(missing_ok=True)
    # Other models may share the input's own data files, so those are not ours to delete.
    unused = [
        file for file in source.data_files if onto_source and not pattern.fullmatch(file.name)
    ]
    return [f"'{file}' is no longer used by this model" for file in sorted(unused)[:3]]


def _entry(path: Path) -> Path:
    """A file's place in its folder, even if it is a symlink: that is what a rename replaces."""
    return path.parent.resolve() / path.name


@reading_a_model()
def save(
    model: ir.Model, path: Path, *, external: bool, progress: Progress = silent
) -> Path | None:
    """Returns the data file, if there is one."""
    model, sizes = model.clone(), []

    def count(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        sizes.append(tensor.nbytes if _is_large(tensor) else 0)
        return tensor

    map_tensors(model, count)
    external = any(sizes) and (external or sum(sizes) > _MOST_INLINE_BYTES)
    try:
        with tempfile.TemporaryDirectory(".partial", ".glufuse-", path.parent) as staging:
            staged, data = Path(staging, "model"), None
            if external:
                data = _write_data(model, Path(staging), path.name, sum(sizes), progress)
            with staged.open("wb") as file:
                _write_model(model, file, sum(sizes), progress)
                _sync(file)
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, staged)
            data = data and data.replace(path.with_name(data.name))
            staged.replace(path)
    except OSError as error:
        raise GlufuseError(f"cannot write '{path}': {error.strerror or error}") from error
    return data


def _is_large(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= _LEAST_LARGE_BYTES


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _write_data(model: ir.Model, folder: Path, name: str, total: int, progress: Progress) -> Path:
    offsets: dict[int, int] = {}
    with (folder / "data").open("w+b") as file:

        def write(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if _is_large(tensor) and id(tensor) not in offsets:
                progress("Saving", file.tell(), total)
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offsets[id(tensor)] = file.tell()
                _write_bytes(tensor, file)
            return tensor

        map_tensors(model, write)
        _sync(file)
        file.seek(0)
        location = f"{name}.{hashlib.file_digest(file, 'sha256').hexdigest()[:_DIGEST_LENGTH]}.data"

    def refer(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        offset = offsets.get(id(tensor))
        return tensor if offset is None else moved(tensor, _Written, location, offset)

    map_tensors(model, refer)
    return (folder / "data").rename(folder / location)


class _Written(ir.ExternalTensor):
    """A tensor in the new data file."""


def _write_bytes(tensor: ir.TensorProtocol, file: BinaryIO) -> None:
    if isinstance(tensor, ir.ExternalTensor):
        tensor.tofile(file)  # copies in pieces
    else:
        file.write(tensor.tobytes())


def _write_model(model: ir.Model, file: BinaryIO, total: int, progress: Progress) -> None:
    """Protobuf's own serializer would hold every inline weight three times over."""

    def embed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        in_source = isinstance(tensor, ir.ExternalTensor) and not isinstance(tensor, _Written)
        return ir.tensor(tensor.numpy(), name=tensor.name) if in_source else tensor

    streamed: dict[str, ir.TensorProtocol] = {}
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        if tensor is not None and _is_large(tensor) and not isinstance(tensor, _Written):
            streamed[name], value.const_value = tensor, moved(tensor, _Written, "", 0)
    map_tensors(model, embed)
    proto = ir.to_proto(model)

    initializers: list[list[_Piece]] = []
    for header in proto.graph.initializer:
        pieces: list[_Piece] = [header.SerializeToString()]
        if header.name in streamed:
            header.ClearField("external_data")
            header.ClearField("data_location")
            pieces = _splice(header, "raw_data", [[streamed[header.name]]])
        initializers.append(pieces)
    for piece in _splice(proto, "graph", [_splice(proto.graph, "initializer", initializers)]):
        if isinstance(piece, bytes):
            file.write(piece)
        else:
            progress("Saving", file.tell(), total)
            _write_bytes(piece, file)


def _splice(message: Message, name: str, contents: list[list[_Piece]]) -> list[_Piece]:
    """A message's encoding, with these contents for one field.

    Fields stay in their usual order, since OpenVINO recognises an ONNX file by the first few.
    """
    number = message.DESCRIPTOR.fields_by_name[name].number
    message.ClearField(name)
    before, after = copy.deepcopy(message), copy.deepcopy(message)
    for field, _ in message.ListFields():
        (before if field.number > number else after).ClearField(field.name)
    pieces: list[_Piece] = [before.SerializeToString()]
    for content in contents:
        size = sum(len(part) if isinstance(part, bytes) else part.nbytes for part in content)
        pieces += [_field(number, size), *content]
    return [*pieces, after.SerializeToString()]


def _field(number: int, size: int) -> bytes:
    """The key and length that open a length-delimited protobuf field."""
    encoded = bytearray([number << 3 | 2])
    while size >= 0x80:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*encoded, size])
