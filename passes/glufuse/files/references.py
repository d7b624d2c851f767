"""The data files that a file refers to, if it is a model, without reading its inline weights."""

from __future__ import annotations

import contextlib
import io
import json
import mmap
import os
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from google.protobuf import text_format
from google.protobuf.message import DecodeError

# A model opens with its IR version.
_MODEL_START = b"\x08"
# A text file is parsed only if it starts like a model or like genai's configuration, and has a
# word somewhere that could name a data file.
_START_MARKS = (b"ir_version", b"irVersion", b'"graph"', b'"decoder"')
_DATA_MARKS = (b"external_data", b"externalData", b'"data_file"')
_TEXT_START_BYTES = 1 << 16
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
        # The file may be no model after all, or a damaged one that still names some data files.
        with contextlib.suppress(DecodeError, RecursionError):
            _walk(file, size, onnx.ModelProto.DESCRIPTOR, found)
    return set(filter(is_a_path, found))


def in_any_format(path: Path) -> set[str]:
    """Returns the data files that a binary model, a text model or a genai configuration names.

    The format is recognised by the content, whatever the file is called.
    """
    with path.open("rb") as file:
        start = file.read(_TEXT_START_BYTES)
        file.seek(0)
        if start.startswith(_MODEL_START):
            return in_stream(file)
        if not any(mark in start for mark in _START_MARKS):
            return set()
        # ONNX's own text format has no word but the key of the entry.
        marks = (*_DATA_MARKS, b'"location"') if b"ir_version" in start else _DATA_MARKS
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if all(content.find(mark) < 0 for mark in marks):
                return set()
        text = file.read().decode("utf-8-sig", "replace")
    return _in_json(text) if text.lstrip().startswith("{") else _in_text_model(text)


def _in_text_model(text: str) -> set[str]:
    """Reads protobuf's text format, or else ONNX's."""
    try:
        model = text_format.Parse(text, onnx.ModelProto(), allow_unknown_field=True)
    except (text_format.ParseError, RecursionError):
        try:
            model = onnx.parser.parse_model(text)
        except (onnx.parser.ParseError, RuntimeError, ValueError):
            return set()
    return in_stream(io.BytesIO(model.SerializeToString()))


def _in_json(text: str) -> set[str]:
    """Returns a model's locations, and each `data_file` of genai's `shared_initializers`."""
    objects: list[dict[str, Any]] = []
    with contextlib.suppress(RecursionError, ValueError):
        json.loads(text, object_hook=objects.append)
    names = [entry.get("value") for entry in objects if entry.get("key") == "location"]
    names += [entry.get("data_file") for entry in objects]
    return {name for name in names if isinstance(name, str) and is_a_path(name)}


def is_a_path(name: str) -> bool:
    """Whether a file could have this name."""
    try:
        return b"\0" not in os.fsencode(name)
    except UnicodeError:
        return False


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
