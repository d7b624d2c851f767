"""Writing a model, one tensor in memory at a time."""

from __future__ import annotations

import copy
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from glufuse.errors import reading_a_model, writing
from glufuse.files import locks, protos, scratch
from glufuse.files.placing import Placement, sync
from glufuse.files.reading import Loaded
from glufuse.files.strips import Stacked
from glufuse.files.tensors import map_tensors, moved
from glufuse.progress import Progress, silent

# Protobuf stops at 2 GiB; the rest is room for the graph itself.
_MAX_INLINE_BYTES = 2**31 - 2**26
# Shape inference reads small tensors, and cannot if they are external.
_MIN_LARGE_BYTES = 1024
# ONNX Runtime maps a data file, so this aligns the weights in memory too.
_ALIGNMENT = 4096

_Piece = bytes | ir.TensorProtocol


def save_like(
    source: Loaded, path: Path, progress: Progress, reserved: Collection[Path] = ()
) -> list[str]:
    """Saves a loaded model with its weights inline or external, as they were.

    Returns the warnings of `save`.
    """
    external = bool(source.data_files)
    return save(
        source.model, path, external=external, source=source, progress=progress, reserved=reserved
    )


def fits_inline(model: ir.Model) -> bool:
    return _large_bytes(model) <= _MAX_INLINE_BYTES


@reading_a_model()
def save(
    model: ir.Model,
    path: Path,
    *,
    external: bool,
    source: Loaded | None = None,
    progress: Progress = silent,
    reserved: Collection[Path] = (),
) -> list[str]:
    """Saves a model, and returns a warning if its data file could not have the usual name.

    The weights are written to a temporary folder first, so the folder's lock is held only to put
    them in place. No data file is written at one of the `reserved` paths.
    """
    model, total = model.clone(), _large_bytes(model)
    external = total > 0 and (external or total > _MAX_INLINE_BYTES)
    scratch.remove_abandoned(path.parent)
    with writing(path), scratch.folder_in(path.parent) as staging:
        staged = staging / "weights"
        with staged.open("wb") as file:
            (_write_data if external else _write_inline)(model, file, total, progress)
        sync(staged)
        proto = _to_proto(model) if external else None
        with locks.locked(path.parent, exclusive=True):
            placement = Placement(path, source, reserved)
            if proto is None:
                placement.put_inline(staged)
            else:
                placement.put_external(staged, partial(_stage_model, proto, staging))
    return placement.warnings


def _stage_model(proto: onnx.ModelProto, staging: Path, data_name: str) -> Path:
    for location in protos.locations(proto):
        location.value = data_name
    staged = staging / f"{len(list(staging.iterdir()))}.onnx"
    staged.write_bytes(proto.SerializeToString())
    sync(staged)
    return staged


def _large_bytes(model: ir.Model) -> int:
    sizes: list[int] = []

    def count(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        sizes.append(tensor.nbytes if _is_large(tensor) else 0)
        return tensor

    map_tensors(model, count)
    return sum(sizes)


def _is_large(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= _MIN_LARGE_BYTES


def _write_data(model: ir.Model, file: BinaryIO, total: int, progress: Progress) -> None:
    # Each tensor is kept alive here, so that no other can get its id.
    offsets: dict[int, tuple[int, ir.TensorProtocol]] = {}

    def write(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not _is_large(tensor):
            return tensor
        if id(tensor) not in offsets:
            progress("Saving", file.tell(), total)
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets[id(tensor)] = file.tell(), tensor
            _write_bytes(tensor, file)
        return moved(tensor, _Written, "unnamed", offsets[id(tensor)][0])

    map_tensors(model, write)


class _Written(ir.ExternalTensor):
    """A tensor in the new data file."""


def _write_bytes(tensor: ir.TensorProtocol, file: BinaryIO) -> None:
    if isinstance(tensor, ir.ExternalTensor):
        tensor.tofile(file)  # copies in pieces
    elif isinstance(tensor, Stacked):
        for part in tensor.parts:
            file.write(part.tobytes())
    else:
        file.write(tensor.tobytes())


def _to_proto(model: ir.Model) -> onnx.ModelProto:
    def embed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        in_source = isinstance(tensor, ir.ExternalTensor) and not isinstance(tensor, _Written)
        return ir.tensor(tensor.numpy(), name=tensor.name) if in_source else tensor

    map_tensors(model, embed)
    proto: onnx.ModelProto = ir.to_proto(model)
    protos.reveal_sparse_attributes(proto)
    return proto


def _write_inline(model: ir.Model, file: BinaryIO, total: int, progress: Progress) -> None:
    """Streams a model with inline weights to a file.

    Protobuf's own serializer would hold every weight in memory three times over.
    """
    streamed: dict[str, ir.TensorProtocol] = {}
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        if tensor is not None and _is_large(tensor):
            streamed[name], value.const_value = tensor, moved(tensor, _Written, "", 0)
    proto = _to_proto(model)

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
