"""A folder of models: its symlinks, and which of its files the models need."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from glufuse.files import references

_MOST_LINKS = 40


def entry(path: Path) -> Path:
    """A file's place in its folder, even if it is a symlink: that is what a rename replaces."""
    return Path(os.path.realpath(path.parent), path.name)


def link_chain(path: Path) -> list[Path]:
    """The entry, and each one that its symlinks lead through."""
    chain = [entry(path)]
    with contextlib.suppress(OSError):  # the last is no link
        while len(chain) < _MOST_LINKS:
            chain.append(entry(chain[-1].parent / chain[-1].readlink()))
    return chain


def data_of(model: Path) -> set[Path]:
    """The entries of a model's data files. Any other file has none."""
    try:
        return {entry(model.parent / name) for name in references.in_binary(model)}
    except OSError:
        return set()


def data_of_others(model: Path, folders: Iterable[Path]) -> set[Path] | None:
    """The entries that the other models there need. None if one of them cannot be read."""
    needed: set[Path] = set()
    try:
        others = [other for folder in folders for other in folder.iterdir()]
    except OSError:
        return None
    for other in others:
        try:
            if other.is_file() and entry(model) not in link_chain(other):
                for name in references.in_any_format(other):
                    needed.update(link_chain(other.parent / name))
        except FileNotFoundError:  # it was deleted meanwhile
            continue
        except OSError:
            if ".onnx" in other.name:
                return None
    return needed
