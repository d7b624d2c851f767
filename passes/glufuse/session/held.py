"""A fused model's files, held open for as long as its session lives.

ONNX Runtime reads a model again when the session's providers change. Open files outlast their
names, so the names can go at once, and the system frees the space however the process ends.
"""

from __future__ import annotations

import contextlib
import mmap
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

from glufuse.files import paths, scratch


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    parent = Path(tempfile.gettempdir())
    scratch.remove_abandoned(parent)
    with scratch.folder_in(parent) as folder:
        yield folder


class HeldModel:
    def __init__(self, path: Path, files: Iterable[Path] | None = None) -> None:
        """`files` are the model and its data files. Searching the model for them takes a while."""
        self.path = path
        with contextlib.ExitStack() as stack:
            self._files = {}
            for file in (path, *paths.data_of(path)) if files is None else files:
                self._files[file.name] = stack.enter_context(file.open("rb"))
            weakref.finalize(self, stack.pop_all().close)

    @contextlib.contextmanager
    def copy(self) -> Iterator[Path]:
        """Yields the path of a temporary copy of the model, with its data files beside it."""
        with temporary_folder() as folder:
            for name, file in self._files.items():
                # Forked processes share a file's position, which a mapping does not use.
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    (folder / name).write_bytes(content)
            yield folder / self.path.name
