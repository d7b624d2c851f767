"""A folder and all below it: its models, their data files, and the other files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from glufuse.errors import GlufuseError, writing
from glufuse.files import copying, paths, references, scratch
from glufuse.files.reading import linked_folders

# These describe the original's files, and can hold a second copy of them.
_BOOKKEEPING = (".git", ".cache")
_CACHE_TAG = "CACHEDIR.TAG"


@dataclass(frozen=True)
class Tree:
    """The files in and below a folder. The paths are relative to `root`, and sorted."""

    root: Path
    models: list[Path]
    others: list[Path]  # all files that are in neither `models` nor `data`
    data: list[Path]  # the data files that only the models read

    @classmethod
    def read(cls, root: Path, without: Path | None = None) -> Tree:
        try:
            found = sorted(_walk(root, without))
        except OSError as error:
            raise GlufuseError(f"cannot read '{error.filename}': {error.strerror}") from error
        # macOS leaves its own ._NAME beside each file on a foreign disk.
        models = [p for p in found if p.suffix.lower() == ".onnx" and not p.name.startswith("._")]
        data: set[Path] = set()
        for model in models:
            data |= paths.data_of(model)
        rest = [path for path in found if path not in models]
        # A model's backup, or genai's configuration, is carried over with the data that it reads.
        for other in [path for path in rest if paths.entry(path) not in data]:
            data -= read_by(other)
        others = [path for path in rest if paths.entry(path) not in data]
        kinds = models, others, [path for path in rest if paths.entry(path) in data]
        return cls(root, *([path.relative_to(root) for path in kind] for kind in kinds))

    def require_models(self) -> Tree:
        if not self.models:
            problem = f"the folder '{self.root}' holds no .onnx file"
            raise GlufuseError("; ".join([problem, *self.warnings]))
        return self

    @property
    def warnings(self) -> list[str]:
        real, found = self.root.resolve(), []
        for other in self.others:
            link = self.root / other
            if link.is_dir() and not link.resolve().is_relative_to(real):
                found.append(f"'{other}' is a link to another folder, which is not searched")
        return found

    def carry(self, other: Path, destination: Path) -> None:
        """Copies one of the `others` to the same place under `destination`.

        The links of a Hugging Face snapshot become files. Any other link that leaves the folder
        stays a link, so that a folder from a stranger cannot have private files copied.
        """
        source, target = self.root / other, destination / other
        real = Path(os.path.realpath(source))
        root = self.root.resolve()
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            allowed = linked_folders(None, root)
            if real.is_file() and any(map(real.is_relative_to, allowed)):
                copying.copy(real, target)
                return
            if real.is_relative_to(root):
                real = Path(os.path.relpath(real, paths.entry(source).parent))
            with copying.replacing(target) as staged:
                staged.symlink_to(real)


def read_by(file: Path) -> set[Path]:
    """Returns the directory entries of the data files that a file of any format names."""
    try:
        names = references.in_any_format(file) if file.is_file() else set()
    except OSError:  # the error shows when the file is carried over
        return set()
    return {paths.entry(file.parent / name) for name in names}


def is_cache(folder: Path) -> bool:
    return (folder / _CACHE_TAG).exists()


def mark_as_cache(folder: Path) -> None:
    """Writes a CACHEDIR.TAG, so that neither we nor a backup program copy the folder's files."""
    if not is_cache(folder):
        (folder / _CACHE_TAG).write_text("Signature: 8a477f597d28d172789f06886806bc55\n")


def _walk(folder: Path, without: Path | None) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name in _BOOKKEEPING or scratch.is_scratch(path.name):
            continue
        if without and paths.entry(path) == without.resolve():
            continue
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir() and not is_cache(path):
            yield from _walk(path, without)


@contextlib.contextmanager
def filling(destination: Path) -> Iterator[Path]:
    """Yields the folder to write into. A new `destination` appears only once it is complete."""
    if destination.is_dir():
        yield destination
        return
    if os.path.lexists(destination):
        raise GlufuseError(f"cannot write a folder to '{destination}': it is a file")
    with writing(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        scratch.remove_abandoned(destination.parent)
        with copying.replacing(destination) as staged:
            staged.mkdir()
            yield staged
