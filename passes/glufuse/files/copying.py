"""Replacing a file in one step. A process that has the old one open or mapped keeps it."""

from __future__ import annotations

import contextlib
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from glufuse.files import scratch
from glufuse.files.placing import sync


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path. What is made there replaces `path`, unless the block raises."""
    with scratch.folder_in(path.parent) as folder:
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
