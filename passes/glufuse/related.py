"""Whether a folder may be written over: it holds a result or a copy of the source, or a part."""

from __future__ import annotations

import filecmp
import re
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from glufuse import files
from glufuse.clients import genai
from glufuse.errors import GlufuseError, writing
from glufuse.files import folders
from glufuse.files.trees import Tree
from glufuse.graphs import holds_fused_nodes
from glufuse.runtime.library import LIBRARY_NAMES

_DATA_SUFFIX = r"(\.\d+)?[._]data(\.next\d*)?"
# File managers leave these.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


def require_related(source: Tree, existing: Tree) -> None:
    for stranger, why in _strangers(source, existing):
        raise GlufuseError(
            f"cannot write to '{existing.root}': it holds '{stranger}', which {why} "
            f"'{source.root}'; choose a new or empty folder"
        )
    for model in source.models:
        if folders.entry(existing.root / model) in folders.link_chain(source.root / model):
            raise GlufuseError(f"cannot write '{existing.root / model}': the input links to it")


def is_same_file(first: Path, second: Path) -> bool:
    """But for the library's entry in genai's configuration."""
    if not first.is_file() or not second.is_file():
        return False
    if first.name != genai.CONFIG:
        with writing(second):
            return filecmp.cmp(first, second, shallow=False)
    texts = set()
    for config in map(genai.config_of, (first, second)):
        if config:
            config.forget_library()
        texts.add(config.text if config else None)
    return len(texts) == 1


def _strangers(source: Tree, existing: Tree) -> Iterator[tuple[Path, str]]:
    is_a_result = False
    for name in existing.models:
        model = _read(existing.root / name) if name in source.models else None
        if model is None or not _are_versions(files.load(source.root / name).model, model):
            yield name, "is not from"
        is_a_result |= model is not None and holds_fused_nodes(model)
    for name in existing.others:
        ours, theirs = source.root / name, existing.root / name
        if name not in source.others:
            if not _may_be_left(name, source):
                yield name, "is not from"
        elif name.name in (*_LITTER, *LIBRARY_NAMES.values()) or not theirs.is_file():
            continue
        elif not is_same_file(ours, theirs):
            is_older = ours.is_file() and theirs.stat().st_mtime_ns <= ours.stat().st_mtime_ns
            if not (is_a_result and is_older):
                yield name, "differs from the one in"


def _read(path: Path) -> ir.Model | None:
    try:
        return files.load(path).model
    except GlufuseError:
        return None


def _are_versions(first: ir.Model, second: ir.Model) -> bool:
    """Fusing changes the weights' layout, so then only the inputs and outputs can tell."""
    if _interface(first) != _interface(second):
        return False
    if holds_fused_nodes(first) or holds_fused_nodes(second):
        return True
    ours, theirs = first.graph.initializers, second.graph.initializers
    return ours.keys() == theirs.keys() and all(_bytes(ours[n]) == _bytes(theirs[n]) for n in ours)


def _interface(model: ir.Model) -> object:
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    return [(v.name, v.dtype, str(v.shape)) for v in (*inputs, *model.graph.outputs)]


def _bytes(value: ir.Value) -> bytes | None:
    tensor = value.const_value
    return None if tensor is None or tensor.dtype == ir.DataType.STRING else tensor.tobytes()


def _may_be_left(name: Path, source: Tree) -> bool:
    """A run that was cut short can leave a data file without its model."""
    if name.name in (*_LITTER, *LIBRARY_NAMES.values()) or name.name.startswith("._"):
        return True
    patterns = (re.escape(str(model)) + _DATA_SUFFIX for model in source.models)
    return any(re.fullmatch(pattern, str(name)) for pattern in patterns)
