"""Whether a folder may be written over: all that it would lose can be made again."""

from __future__ import annotations

import filecmp
import re
from pathlib import Path
from typing import NoReturn

import onnx_ir as ir

from glufuse import files
from glufuse.errors import GlufuseError, writing
from glufuse.files import paths
from glufuse.files.readers import Readers
from glufuse.files.trees import Tree, is_cache
from glufuse.folders import genai, likeness
from glufuse.fusion import records
from glufuse.fusion.options import Options
from glufuse.graph.editing import holds_fused_nodes
from glufuse.library import LIBRARY_NAMES

_DATA_SUFFIX = r"(\.\d+)?[._]data(\.glufuse\.next\d*)?"
# These files may always be lost: our library, and what file managers leave behind.
_DISPOSABLE = (*LIBRARY_NAMES.values(), ".DS_Store", "Thumbs.db", "desktop.ini")


def require_no_other_readers(source: Tree, destination: Path) -> None:
    """Raises if writing would change the source, or the weights of a model that is not replaced.

    Not even `force` overrides this.
    """
    for model in source.models:
        if paths.entry(destination / model) in paths.link_chain(source.root / model):
            raise GlufuseError(f"cannot write '{destination / model}': the input links to it")
    names = [*source.models, *source.others]
    replaced = {paths.entry(destination / name) for name in names}
    readers = Readers({(destination / name).parent for name in names})
    for name in names:
        others = readers.of(paths.entry(destination / name)) - replaced
        if others and not is_same_file(source.root / name, destination / name):
            raise GlufuseError(
                f"cannot write '{destination / name}': '{min(others)}' reads its weights there"
            )


def require_replaceable(source: Tree, existing: Tree, options: Options | None) -> list[Path]:
    """Raises unless all that `existing` would lose can be made again from `source`.

    Returns the files, other than models, that an earlier result holds and that the source's newer
    ones will replace. `options` are those of `optimize`, or None for `restore`.
    """

    def refuse(name: Path, why: str) -> NoReturn:
        raise GlufuseError(
            f"cannot write to '{existing.root}': it holds '{name}', which {why} "
            f"'{source.root}'; choose a new or empty folder, or use --force"
        )

    is_a_result, copied = False, set[str]()
    unexplained: dict[Path, str] = {}  # plain models, any of which may be someone's only original
    for name in existing.models:
        if name not in source.models:
            refuse(name, "is not from")
        if (theirs := _read(existing.root / name)) is None:
            refuse(name, "is damaged or is not from")
        ours = files.load(source.root / name)
        if records.changes(ours.model) - records.changes(theirs.model):
            refuse(name, "still has the results that an option has changed in")
        recorded = records.origin(theirs.model)
        if not holds_fused_nodes(theirs.model) and not recorded.content:
            if not likeness.is_plain_copy(ours.model, theirs.model):
                unexplained[name] = likeness.content_of(theirs)
        elif recorded.place == likeness.place_of(ours):
            is_a_result = True
            copied.update(recorded.siblings)
        elif not _has_same_weights(ours, theirs.model, recorded, options):
            refuse(name, "differs in its weights from the one in")
    for name, content in unexplained.items():
        if content not in copied:
            refuse(name, "differs from the one in")
    changed = []
    for name in existing.others:
        if name in source.others:
            is_file = name.name not in _DISPOSABLE and (existing.root / name).is_file()
            if is_file and not is_same_file(source.root / name, existing.root / name):
                changed.append(name)
        elif not _may_be_left(name, source):
            refuse(name, "is not from")
    for name in changed:
        # Even beside the same weights, a file that differs could be a fine-tune's adapter.
        # `restore` always refuses, since it cannot give a warning.
        if not (options and is_a_result and _is_newer(source.root / name, existing.root / name)):
            refuse(name, "differs from the one in")
    for name in (*source.models, *source.others):
        if any(is_cache(existing.root / folder) for folder in name.parents[:-1]):
            refuse(Path(name.parts[0]), "has a cache that is not from")
    return changed


def _has_same_weights(
    source: files.Loaded, optimized: ir.Model, recorded: records.Origin, options: Options | None
) -> bool:
    if recorded.content == likeness.content_of(source):
        return True
    return likeness.holds_same_weights(source.model, optimized, options)


def is_same_file(first: Path, second: Path) -> bool:
    """Whether two files have equal contents, apart from our library in a genai configuration."""
    if not first.is_file() or not second.is_file():
        return False
    if first.name != genai.CONFIG:
        with writing(second):
            return filecmp.cmp(first, second, shallow=False)
    configs = map(genai.config_of, (first, second))
    return len({config.without_library() if config else None for config in configs}) == 1


def _is_newer(first: Path, second: Path) -> bool:
    return first.is_file() and first.stat().st_mtime_ns >= second.stat().st_mtime_ns


def _read(path: Path) -> files.Loaded | None:
    try:
        return files.load(path)
    except GlufuseError:
        return None


def _may_be_left(name: Path, source: Tree) -> bool:
    """Whether a file that is not among the source's `others` may be in the destination.

    Besides disposable files, that allows data files: an interrupted run can leave one without its
    model.
    """
    if name.name in _DISPOSABLE or name.name.startswith("._") or name in source.data:
        return True
    patterns = (re.escape(str(model)) + _DATA_SUFFIX for model in source.models)
    return any(re.fullmatch(pattern, str(name)) for pattern in patterns)
