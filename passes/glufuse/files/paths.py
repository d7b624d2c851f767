"""A folder of models: its symlinks, and which of its files the models need."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from glufuse.files import references

_MAX_LINKS = 40


def entry(path: Path) -> Path:
    """Returns a file's directory entry: its path with the folder resolved, but not the file.

    A rename replaces that entry, even if it is a symlink.
    """
    return Path(os.path.realpath(path.parent), path.name)


def link_chain(path: Path) -> list[Path]:
    """Returns a path's directory entry, followed by each entry that its symlinks lead through."""
    chain = [entry(path)]
    with contextlib.suppress(OSError):  # the last is no link
        while len(chain) < _MAX_LINKS:
            chain.append(entry(chain[-1].parent / chain[-1].readlink()))
    return chain


def data_of(model: Path) -> set[Path]:
    """Returns the directory entries of a model's data files. A file that is no model has none."""
    try:
        return {entry(model.parent / name) for name in references.in_binary(model)}
    except OSError:
        return set()
