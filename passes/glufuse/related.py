"""Whether a folder may be written over: it holds a result or a copy of the source, or a part."""

from __future__ import annotations

import filecmp
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

import onnx_ir as ir

from glufuse import files, versions
from glufuse.clients import genai
from glufuse.errors import GlufuseError, reading_a_model, writing
from glufuse.files import folders
from glufuse.files.trees import Tree, is_cache
from glufuse.graphs import holds_fused_nodes
from glufuse.report import silent
from glufuse.rewrite.restore import restore_model
from glufuse.runtime.library import LIBRARY_NAMES

_DATA_SUFFIX = r"(\.\d+)?[._]data(\.next\d*)?"
# Ours, and what file managers leave.
_DISPOSABLE = (*LIBRARY_NAMES.values(), ".DS_Store", "Thumbs.db", "desktop.ini")


def require_related(source: Tree, existing: Tree, *, may_update: bool) -> list[Path]:
    """Returns the other files of an earlier result that differ from the source's, and are older."""

    def refuse(name: Path, why: str) -> NoReturn:
        raise GlufuseError(
            f"cannot write to '{existing.root}': it holds '{name}', which {why} "
            f"'{source.root}'; choose a new or empty folder"
        )

    is_a_result, is_an_export, changed = False, True, []
    for name in existing.models:
        if name not in source.models:
            refuse(name, "is not from")
        if (theirs := _read(existing.root / name)) is None:
            refuse(name, "is damaged or is not from")
        ours = files.load(source.root / name).model
        if not _have_one_interface(ours, theirs):
            refuse(name, "has other inputs or outputs than the one in")
        is_an_export &= not holds_fused_nodes(ours)
        if holds_fused_nodes(theirs):
            is_a_result = True
        elif not _is_plain_copy(ours, theirs):  # it may be someone's only original
            refuse(name, "differs from the one in")
    for name in existing.others:
        if name not in source.others:
            if not _may_be_left(name, source):
                refuse(name, "is not from")
        elif name.name in _DISPOSABLE or not (existing.root / name).is_file():
            continue
        elif not is_same_file(source.root / name, existing.root / name):
            changed.append(name)
    for name in changed:
        is_newer = _is_newer(source.root / name, existing.root / name)
        if not (may_update and is_a_result and is_an_export and is_newer):
            refuse(name, "differs from the one in")
    for name in (*source.models, *source.others):
        if any(is_cache(existing.root / folder) for folder in name.parents[:-1]):
            refuse(Path(name.parts[0]), "has a cache that is not from")
    for model in source.models:
        if folders.entry(existing.root / model) in folders.link_chain(source.root / model):
            raise GlufuseError(f"cannot write '{existing.root / model}': the input links to it")
    return changed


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


def _is_newer(first: Path, second: Path) -> bool:
    return first.is_file() and first.stat().st_mtime_ns >= second.stat().st_mtime_ns


def _read(path: Path) -> ir.Model | None:
    try:
        return files.load(path).model
    except GlufuseError:
        return None


def _have_one_interface(first: ir.Model, second: ir.Model) -> bool:
    """Fusing changes the weights' layout, so only this can tell two optimized models apart."""
    ours, theirs = _interface(first), _interface(second)
    if [value.name for value in ours] != [value.name for value in theirs]:
        return False
    for one, other in zip(ours, theirs, strict=True):
        # The pass may state what the original left out.
        if one.dtype and other.dtype and one.type != other.type:
            return False
        if None not in (one.shape, other.shape) and str(one.shape) != str(other.shape):
            return False
    return True


def _interface(model: ir.Model) -> list[ir.Value]:
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    return [*inputs, *model.graph.outputs]


@reading_a_model()
def _is_plain_copy(source: ir.Model, plain: ir.Model) -> bool:
    """Whether `plain` could be made again: it is the source, or what `restore` makes of it."""
    if holds_fused_nodes(source):
        restore_model(source, silent)
    return _contents(source) == _contents(plain)


def _contents(model: ir.Model) -> object:
    """All but its values' types, of which the pass may state more."""
    versions.complete_imports(model)
    functions = {name: _structure(function.graph) for name, function in model.functions.items()}
    defaults = {name: _attributes(function) for name, function in model.functions.items()}
    return _structure(model.graph), functions, defaults, model.metadata_props, model.doc_string


def _structure(graph: ir.Graph) -> object:
    nodes = frozenset(
        (node.op_identifier(), _names(node.inputs), _names(node.outputs), _attributes(node))
        for node in graph
    )
    stored = frozenset((name, _digest(x.const_value)) for name, x in graph.initializers.items())
    imports = frozenset(graph.opset_imports.items())
    return _names(graph.inputs), _names(graph.outputs), nodes, stored, imports


def _names(values: Iterable[ir.Value | None]) -> object:
    """With their places, since saving drops the omitted ones at the end."""
    return tuple((place, x.name) for place, x in enumerate(values) if x and x.name)


def _attributes(owner: ir.Node | ir.Function) -> object:
    found: set[object] = set()
    for name, attribute in owner.attributes.items():
        if attribute.value is None:  # the caller's
            found.add((name, attribute.ref_attr_name, None))
        elif attribute.type == ir.AttributeType.GRAPH:
            found.add((name, _structure(attribute.value)))
        elif attribute.type == ir.AttributeType.TENSOR:
            found.add((name, _digest(attribute.value)))
        else:
            found.add(ir.serde.serialize_attribute(attribute).SerializeToString())
    return frozenset(found)


def _digest(tensor: ir.TensorProtocol | None) -> object:
    if tensor is None:
        return None
    is_text = tensor.dtype == ir.DataType.STRING
    data = repr(tensor.numpy().tolist()).encode() if is_text else tensor.tobytes()
    return tensor.dtype, tensor.shape.numpy(), hashlib.sha256(data).digest()


def _may_be_left(name: Path, source: Tree) -> bool:
    """A run that was cut short can leave a data file without its model."""
    if name.name in _DISPOSABLE or name.name.startswith("._"):
        return True
    patterns = (re.escape(str(model)) + _DATA_SUFFIX for model in source.models)
    return any(re.fullmatch(pattern, str(name)) for pattern in patterns)
