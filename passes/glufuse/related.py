"""Whether a folder may be written over: it holds a result or a copy of the source, or a part."""

from __future__ import annotations

import filecmp
import re
from pathlib import Path
from typing import NoReturn

import onnx_ir as ir

from glufuse import files
from glufuse.clients import genai
from glufuse.errors import GlufuseError, writing
from glufuse.files import folders
from glufuse.files.trees import Tree, is_cache
from glufuse.graphs import holds_fused_nodes
from glufuse.likeness import have_one_interface, is_plain_copy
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
        if not have_one_interface(ours, theirs):
            refuse(name, "has other inputs or outputs than the one in")
        is_an_export &= not holds_fused_nodes(ours)
        if holds_fused_nodes(theirs):
            is_a_result = True
        elif not is_plain_copy(ours, theirs):  # it may be someone's only original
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


def _may_be_left(name: Path, source: Tree) -> bool:
    """A run that was cut short can leave a data file without its model."""
    if name.name in _DISPOSABLE or name.name.startswith("._"):
        return True
    patterns = (re.escape(str(model)) + _DATA_SUFFIX for model in source.models)
    return any(re.fullmatch(pattern, str(name)) for pattern in patterns)
