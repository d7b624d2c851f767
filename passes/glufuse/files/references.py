"""The data files that a file refers to, if it is a model, without reading its inline weights."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError

# A model opens with its IR version.
_MODEL_START = b"\x08"
_TEXT_SUFFIXES = {".json", ".onnxjson", ".onnxtxt", ".pbtxt", ".prototxt", ".textproto", ".txtpb"}
_LOCATION_IN_TEXT = re.compile(r'"location"[\s,:]*(?:"?value"?\s*:\s*)?"([^"]*)"')
_HOLD_TENSORS = {"AttributeProto", "FunctionProto", "GraphProto", "NodeProto"}
_HOLD_TENSORS |= {"SparseTensorProto", "TensorProto"}
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def in_binary(path: Path) -> set[str]:
    with path.open("rb") as file:
        return in_stream(file)


def in_stream(file: BinaryIO) -> set[str]:
    found: set[str] = set()
    if file.read(1) == _MODEL_START:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        # It is no model after all, or a damaged one that still names some.
        with contextlib.suppress(DecodeError, RecursionError):
            _walk(file, size, onnx.ModelProto.DESCRIPTOR, found)
    return {name for name in found if "\0" not in name}


def in_any_format(path: Path) -> set[str]:
    """In text, this may find more than there are."""
    if path.suffix.lower() not in _TEXT_SUFFIXES:
        return in_binary(path)
    found = _LOCATION_IN_TEXT.findall(path.read_text(errors="replace"))
    return in_binary(path) | {name for name in found if "\0" not in name}


def _walk(file: BinaryIO, end: int, message: Any, found: set[str]) -> None:
    location, is_external = None, False
    while file.tell() < end:
        number, wire_type = divmod(_varint(file), 8)
        field = message.fields_by_number.get(number)
        name = field.name if field else ""
        if number and wire_type == _VARINT:
            value = _varint(file)
            is_external |= name == "data_location" and value == onnx.TensorProto.EXTERNAL
            continue
        size = _varint(file) if wire_type == _DELIMITED else _FIXED_SIZES.get(wire_type)
        if not number or size is None or (stop := file.tell() + size) > end:
            raise DecodeError
        inner = field.message_type if field and wire_type == _DELIMITED else None
        if name == "external_data":
            entry = onnx.StringStringEntryProto.FromString(file.read(size))
            location = os.fsdecode(entry.value) if entry.key == "location" else location
        elif inner and inner.name in _HOLD_TENSORS:
            _walk(file, stop, inner, found)
        file.seek(stop)
    if is_external and location:
        found.add(location)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError
