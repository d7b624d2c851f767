"""Digests of files, remembered so that an unchanged file is not read again."""

from __future__ import annotations

import contextlib
import hashlib
import re
import time
from collections.abc import Callable
from pathlib import Path

from glufuse.files import copying, scratch
from glufuse.files.trees import mark_as_cache

# Two writes within one tick of a file system's clock leave the same times.
_TICK_SECONDS = 0.02
_SECOND = 10**9
_MAX_MEMOS = 1000
DIGEST = re.compile("[0-9a-f]{64}")


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def write_sealed(path: Path, text: str, key: object) -> None:
    """Writes a text with a checksum, so that `read_sealed` can detect damage or another key."""
    with copying.replacing(path) as staged:
        staged.write_bytes(f"{digest_of(key, text)}\n{text}".encode())


def read_sealed(path: Path, key: object) -> str | None:
    """Returns the text of `write_sealed`, or None unless it is whole and has the same key."""
    try:
        seal, _, text = path.read_bytes().decode().partition("\n")
    except (OSError, ValueError):
        return None
    return text if seal == digest_of(key, text) else None


class Digests:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def of(self, path: Path) -> str:
        """Returns a file's SHA-256 digest, which is remembered for as long as its status is equal.

        Any write to a file moves its ctime, which no program can set back.
        """
        stamp = _stamp(path)
        latest = max(stamp[-2:])
        age = time.time() - latest / _SECOND

        def read() -> str:
            if 0 <= age < _TICK_SECONDS:
                time.sleep(_TICK_SECONDS - age)
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        # Some file systems count whole seconds, or two. There the digest of a file that is so new
        # is not remembered.
        return self.remembered(stamp, read) if latest % _SECOND or age > 2 else read()

    def remembered(self, key: object, work_out: Callable[[], str]) -> str:
        """Returns the text that is stored for `key`. If there is none, it stores `work_out()`."""
        memo = self._folder / digest_of(key)
        if (text := read_sealed(memo, key)) is None:
            text = work_out()
            with contextlib.suppress(OSError):  # a cache may be read-only
                self._folder.mkdir(parents=True, exist_ok=True)
                mark_as_cache(self._folder)
                write_sealed(memo, text, key)
        return text

    def forget_oldest(self) -> None:
        """Deletes the oldest memos past the limit, since each version of each file leaves one.

        A memo that is still needed is computed again.
        """
        with contextlib.suppress(OSError):
            scratch.remove_abandoned(self._folder)
            memos = [path for path in self._folder.iterdir() if DIGEST.fullmatch(path.name)]
            memos.sort(key=lambda path: path.stat().st_mtime_ns)
            for memo in memos[:-_MAX_MEMOS]:
                memo.unlink()


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
