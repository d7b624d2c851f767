"""The data files that a file refers to, if it is a model, without reading its inline weights."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from google.protobuf import text_encoding
from google.protobuf.message import DecodeError

# A model opens with its IR version.
_MODEL_START = b"\x08"
# A model in JSON, protobuf's text or ONNX's, and genai's configuration, have one of these early on.
_TEXT_MARK, _TEXT_START_BYTES = re.compile(rb'ir_?[vV]ersion|"graph"|"decoder"'), 1 << 16
# genai's `shared_initializers` are ranges of a `data_file`.
_LOCATION_IN_TEXT = re.compile(
    rb'"(?:location|data_file)"[\s,:]*(?:"?value"?\s*:\s*)?("(?:[^"\\]|\\.)*")'
)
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
    return set(filter(is_a_path, found))


def in_any_format(path: Path) -> set[str]:
    """It goes by the content, whatever the file is called. In text it may find too many."""
    with path.open("rb") as file:
        start = file.read(_TEXT_START_BYTES)
        file.seek(0)
        if start.startswith(_MODEL_START) or not _TEXT_MARK.search(start):
            return in_stream(file)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            quoted = set(_LOCATION_IN_TEXT.findall(text))
    return {name for string in quoted for name in _unquoted(string) if is_a_path(name)}


def is_a_path(name: str) -> bool:
    """Whether a file could have this name."""
    try:
        return b"\0" not in os.fsencode(name)
    except UnicodeError:
        return False


def _unquoted(string: bytes) -> Iterator[str]:
    """As JSON spells it, and as protobuf's text does, with octal escapes."""
    with contextlib.suppress(ValueError):
        yield json.loads(string)
    with contextlib.suppress(ValueError):
        yield os.fsdecode(text_encoding.CUnescape(os.fsdecode(string[1:-1])))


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
