"""A folder of models: its lock, its symlinks, and which of its files the models need."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from glufuse.errors import GlufuseError
from glufuse.files import references

_MOST_LINKS = 40
# Any program may lock a folder, for as long as it likes. A reader then goes on without.
_MOST_SECONDS = {fcntl.LOCK_SH: 5, fcntl.LOCK_EX: 600}
_POLL_SECONDS = 0.01


@contextlib.contextmanager
def locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """A model and its data are read, or switched, with no other switch in between."""
    with contextlib.ExitStack() as stack:
        # Some network file systems lock no folder.
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            if _lock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH):
                # Closing is not enough: a child that was forked meanwhile has the descriptor too.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            elif exclusive:
                raise GlufuseError(f"cannot write to '{folder}': another program has locked it")
        yield


def _lock(descriptor: int, mode: int) -> bool:
    deadline = time.monotonic() + _MOST_SECONDS[mode]
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            return True
        time.sleep(_POLL_SECONDS)
    return False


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
