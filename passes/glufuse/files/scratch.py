"""Temporary folders that do not pile up when their process is killed.

The owner keeps a file in the folder locked. The system releases that lock however the process ends,
so a later run can tell which folders are abandoned.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from glufuse.files import locks

_PREFIX, _SUFFIX = ".glufuse-", ".partial"
_LOCK, _CONTENT = "glufuse.lock", "content"


def is_scratch(name: str) -> bool:
    return name.startswith(_PREFIX) and name.endswith(_SUFFIX)


@contextlib.contextmanager
def folder_in(parent: Path) -> Iterator[Path]:
    """Yields an empty temporary folder, from which a rename into `parent` is atomic."""
    while True:
        made = Path(tempfile.mkdtemp(_SUFFIX, _PREFIX, parent))
        try:
            with locks.claiming(made / _LOCK, create=True) as is_ours:
                # Otherwise another process took it for abandoned before we had locked it.
                if is_ours is None or (is_ours and (made / _LOCK).exists()):
                    (made / _CONTENT).mkdir()
                    yield made / _CONTENT
                    return
        finally:
            _remove(made)


def remove_abandoned(parent: Path) -> None:
    with contextlib.suppress(OSError):
        for folder in parent.glob(f"{_PREFIX}*{_SUFFIX}"):
            if folder.is_symlink() or not _is_own(folder):
                continue
            with locks.claiming(folder / _LOCK, create=False) as is_abandoned:
                if is_abandoned:
                    _remove(folder)
            if is_abandoned:  # Windows deletes no file that is open
                _remove(folder)


def _is_own(folder: Path) -> bool:
    """Whether this user owns the folder.

    In a shared temporary folder, another user's could turn into a link while it is removed.
    """
    return not hasattr(os, "getuid") or folder.lstat().st_uid == os.getuid()


def _remove(folder: Path) -> None:
    """Deletes a temporary folder, and its lock file last.

    So whatever cannot be deleted now is tried again later.
    """
    shutil.rmtree(folder / _CONTENT, ignore_errors=True)
    if not (folder / _CONTENT).exists():
        shutil.rmtree(folder, ignore_errors=True)
