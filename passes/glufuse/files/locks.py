"""Locks on folders and files, which end with their process."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from glufuse.errors import GlufuseError

# Any program may lock a folder, for as long as it likes. After these times a reader goes on without
# the lock, and a writer fails.
_MAX_READER_SECONDS, _MAX_WRITER_SECONDS = 5, 600
_POLL_SECONDS = 0.01

if sys.platform == "win32":
    import msvcrt

    def _open(folder: Path) -> int:
        """Opens a file that stands for the folder, since Windows cannot lock a folder.

        Only the processes of one user share that file.
        """
        name = hashlib.sha256(os.fsencode(os.path.normcase(folder.resolve()))).hexdigest()
        return os.open(Path(tempfile.gettempdir(), f"glufuse-{name}.lock"), os.O_CREAT | os.O_RDWR)

    def _try_lock(descriptor: int, exclusive: bool) -> None:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError from error

    def _unlock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _open(folder: Path) -> int:
        return os.open(folder, os.O_RDONLY)

    def _try_lock(descriptor: int, exclusive: bool) -> None:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)

    def _unlock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextlib.contextmanager
def locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """Locks a folder, so that no other save comes between a model and its data files.

    Readers share the lock, and a writer holds it alone.
    """
    with contextlib.ExitStack() as stack:
        # Some network file systems lock no folder.
        with contextlib.suppress(OSError):
            descriptor = _open(folder)
            stack.callback(os.close, descriptor)
            if _lock(descriptor, exclusive):
                # Closing is not enough: a child that was forked meanwhile has the descriptor too.
                stack.callback(_unlock, descriptor)
            elif exclusive:
                raise GlufuseError(f"cannot write to '{folder}': another program has locked it")
        yield


@contextlib.contextmanager
def claiming(path: Path, *, create: bool) -> Iterator[bool | None]:
    """Tries to lock a file without waiting.

    Yields True if it is now ours, False if another process holds it, and None if it cannot be
    locked.
    """
    with contextlib.ExitStack() as stack:
        is_ours: bool | None = True
        try:
            descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
            stack.callback(os.close, descriptor)
            _try_lock(descriptor, True)
            stack.callback(_unlock, descriptor)
        except BlockingIOError:
            is_ours = False
        except OSError:
            is_ours = None
        yield is_ours


def _lock(descriptor: int, exclusive: bool) -> bool:
    deadline = time.monotonic() + (_MAX_WRITER_SECONDS if exclusive else _MAX_READER_SECONDS)
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            _try_lock(descriptor, exclusive)
            return True
        time.sleep(_POLL_SECONDS)
    return False
