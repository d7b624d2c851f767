"""A folder of models: its lock, its symlinks, and which of its files the models refer to."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from glufuse.files import protos

_MOST_LINKS = 40
_MOST_MODEL_BYTES = 2**31
# A model opens with its IR version, and this entry names a data file: a length, then the name.
_MODEL_START = b"\x08"
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")
_LOCATION_IN_TEXT = re.compile(r'"location"\s*:\s*"([^"]*)"')
_PIECE = 1 << 24
_MOST_ENTRY_BYTES = 1 << 15


@contextlib.contextmanager
def locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """A model and its data are read, or switched, with no other switch in between."""
    with contextlib.ExitStack() as stack:
        # Some network file systems lock no folder.
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


def entry(path: Path) -> Path:
    """A file's place in its folder, even if it is a symlink: that is what a rename replaces."""
    return Path(os.path.realpath(path.parent), path.name)


def link_chain(path: Path) -> list[Path]:
    """The entry, and each one that its symlinks lead through."""
    chain = [entry(path)]
    while chain[-1].is_symlink() and len(chain) < _MOST_LINKS:
        chain.append(entry(chain[-1].parent / chain[-1].readlink()))
    return chain


def data_of(model: Path) -> set[Path]:
    """The entries of exactly those data files that a model refers to. Any other file has none."""
    try:
        if not model.is_file() or not _mentions(model):
            return set()
        found = protos.locations(onnx.load_from_string(model.read_bytes()))
    except (DecodeError, OSError):
        return set()
    return {entry(model.parent / place.value) for place in found if "\0" not in str(place.value)}


def data_of_others(model: Path) -> set[Path]:
    """The entries that the other models in this one's folder may need, whatever their names."""
    needed: set[Path] = set()
    for other in model.parent.iterdir():
        with contextlib.suppress(OSError):
            if other.is_file() and entry(model) not in link_chain(other):
                for location in _mentions(other):
                    needed.update(link_chain(other.parent / location))
    return needed


def is_model(path: Path) -> bool:
    try:
        if path.stat().st_size > _MOST_MODEL_BYTES:
            return False
        with path.open("rb") as file:
            if file.read(1) != _MODEL_START:
                return False
        return bool(onnx.load_from_string(path.read_bytes()).graph.node)
    except (DecodeError, OSError):
        return False


def _mentions(path: Path) -> set[str]:
    """All that looks like a data file's name. Parsing would hold the model's inline weights."""
    if path.stat().st_size > _MOST_MODEL_BYTES:
        return set()
    if path.suffix.lower() == ".onnxtxt":
        return set(_LOCATION_IN_TEXT.findall(path.read_text(errors="replace")))
    names: set[bytes] = set()
    with path.open("rb") as file:
        window = file.read(1)
        is_wanted = window == _MODEL_START
        while is_wanted and (piece := file.read(_PIECE)):
            window = window[-_MOST_ENTRY_BYTES:] + piece
            for found in _LOCATION.finditer(window):
                length = sum((byte & 0x7F) << 7 * n for n, byte in enumerate(found[1]))
                names.add(window[found.end() : found.end() + length])
    return {os.fsdecode(name) for name in names if b"\0" not in name}
