"""Replacing a file in one step. A process that has the old one open or mapped keeps it."""

from __future__ import annotations

import contextlib
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from glufuse.files.placing import sync

_PREFIX, _SUFFIX = ".glufuse-", ".partial"


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A folder in this one, from which a rename is atomic."""
    with tempfile.TemporaryDirectory(_SUFFIX, _PREFIX, folder) as made:
        yield Path(made)


def is_staging(name: str) -> bool:
    return name.startswith(_PREFIX) and name.endswith(_SUFFIX)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """What is made at the given place takes that of `path`, unless an exception is raised."""
    with staging(path.parent) as folder:
        yield folder / "new"
        (folder / "new").replace(path)


def copy(source: Path, path: Path) -> None:
    with replacing(path) as staged:
        shutil.copyfile(source, staged)
        _finish(staged, like=source)


def rewrite(path: Path, content: bytes) -> None:
    with replacing(path) as staged:
        staged.write_bytes(content)
        _finish(staged, like=path)


def _finish(staged: Path, like: Path) -> None:
    sync(staged)
    staged.chmod(stat.S_IMODE(like.stat().st_mode) & 0o777)
