"""Putting a finished model and its data file into their folder, whole at every instant.

Only the replaced model's data files are overwritten or deleted, and only if no other file refers
to them. Tools fetch a data file by its conventional name, so where the replaced model holds that
name, the switch takes two steps: to the new data under a second name, and from there to a copy
under the first. A hard link would save the copy, but onnx refuses to load data that has two.
"""

from __future__ import annotations

import contextlib
import filecmp
import glob
import itertools
import os
import re
import shutil
import stat
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from glufuse.errors import GlufuseError
from glufuse.files import paths
from glufuse.files.readers import Readers
from glufuse.files.reading import Loaded

# No file of a user's has this in its name, so one that nothing reads can be deleted.
_INTERIM = ".glufuse.next"
_INTERIM_SUFFIX = re.compile(rf"{re.escape(_INTERIM)}\d*$")
# Models of format version 1 name their data file after its digest. New data would not match that
# name, so it is not reused.
_DIGEST_NAME = re.compile(r".*\.[0-9a-f]{12}\.data")
_OWNER_READS_AND_WRITES = 0o600


def require_writable(path: Path) -> None:
    """Raises if `path` cannot become a file, so that we fail before the work and not after it."""
    if path.is_dir():
        raise GlufuseError(f"cannot write '{path}': it is a folder")
    if path.exists() and not path.is_file():
        raise GlufuseError(f"cannot write '{path}': it is not a regular file")
    if not path.parent.is_dir():
        raise GlufuseError(f"cannot write '{path}': its folder does not exist")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Placement:
    """Moves one staged model and its data into place. Make and use it under the folder's lock."""

    def __init__(self, path: Path, source: Loaded | None, reserved: Collection[Path] = ()) -> None:
        """`reserved` are entries that must not be written, besides those that other files read."""
        self._path, self._folder = paths.entry(path), paths.entry(path).parent
        self._source_data = sorted(source.data_files) if source else []
        chain = paths.link_chain(source.path) if source and source.path else []
        self._source_files, self._is_in_place = [*self._source_data, *chain], self._path in chain
        self._replaced = paths.data_of(self._path)
        self.warnings: list[str] = []

        inside = {file for file in self._replaced if file.is_relative_to(self._folder)}
        readers = Readers({self._folder, *(file.parent for file in inside)})
        others = readers.files_of_others(self._path)
        read = {link for file in self._source_data for link in paths.link_chain(file)}
        if self._path in read or self._path in others:
            raise GlufuseError(f"cannot write '{path}': it holds a model's weights")
        self._needed = {self._path, *others, *reserved}
        if not self._is_in_place:
            self._needed |= {*read, *chain}
        # What we may overwrite or delete.
        self._released = inside - self._needed if readers.are_all_known else set()

    def put_inline(self, model: Path) -> None:
        self._move(model, self._path, self._path)
        self._delete_released(None)

    def put_external(self, data: Path, write_model: Callable[[str], Path]) -> None:
        """Moves a staged data file into place, with a model that refers to it.

        `write_model` stages a model that reads its data from the given location, and returns its
        path.
        """
        wanted = next(self._data_names())
        name = next(name for name in self._data_names() if self._is_free(name, data))
        if name != wanted:
            self.warnings.append(f"'{wanted}' is in use, so the weights are in '{name}'")
        final, model = self._folder / name, write_model(name)
        like = min(filter(Path.exists, self._replaced), default=self._path)
        if final in self._replaced:
            names = (f"{name}{_INTERIM}{number or ''}" for number in itertools.count())
            interim = next(name for name in names if self._is_free(name, data, switching=False))
            first, copy = write_model(interim), data.with_suffix(".copy")
            shutil.copyfile(data, copy)
            sync(copy)
            self._move(copy, self._folder / interim, like)
            self._move(first, self._path, self._path)
            self._released.add(self._folder / interim)
        self._move(data, final, like)
        self._move(model, self._path, self._path)
        self._delete_released(final)

    def _data_names(self) -> Iterator[str]:
        """Yields names for the data file without end, in order of preference."""
        files = sorted(self._replaced) if self._is_in_place else self._source_data
        files = [_before_interim(file) for file in files]
        is_alone = self._is_in_place and len(files) == 1 and files[0].is_relative_to(self._folder)
        if is_alone and not _DIGEST_NAME.fullmatch(files[0].name):
            yield files[0].relative_to(self._folder).as_posix()
        suffix = "_data" if any(file.name.endswith("_data") for file in files) else ".data"
        yield self._path.name + suffix
        yield from (f"{self._path.name}.{number}{suffix}" for number in itertools.count(2))

    def _is_free(self, name: str, data: Path, *, switching: bool = True) -> bool:
        """Whether the data may be written under this name.

        With `switching`, that includes the replaced model's own data files. An unrelated file is
        never changed, since a model that we cannot see may need it.
        """
        place = self._folder / name
        if place in self._replaced:
            return switching and place in self._released
        if place in self._needed:
            return False
        if not os.path.lexists(place) or _INTERIM in name:
            return True
        # An interrupted save leaves behind the data file that the model has just switched from, or
        # one that equals the new data.
        was_left = place in map(_before_interim, self._released)
        return was_left or (place.is_file() and filecmp.cmp(place, data, shallow=False))

    def _move(self, staged: Path, place: Path, like: Path) -> None:
        """Renames a staged file to `place`, with the mode and the owner of `like`.

        If `like` does not exist, the file gets no more readers than the input has.
        """
        if like.exists():
            status = like.stat()
            staged.chmod(stat.S_IMODE(status.st_mode))
            if sys.platform != "win32":
                with contextlib.suppress(OSError):  # only root may give a file away
                    os.chown(staged, -1, status.st_gid)
                    os.chown(staged, status.st_uid, -1)
        else:
            mode = stat.S_IMODE(staged.stat().st_mode)
            for file in filter(Path.exists, self._source_files):
                mode &= file.stat().st_mode | _OWNER_READS_AND_WRITES
            staged.chmod(mode)
        staged.replace(place)
        with contextlib.suppress(OSError):  # not every file system syncs a folder
            sync(place.parent)

    def _delete_released(self, kept: Path | None) -> None:
        for file in self._released - {kept}:
            if not file.is_dir():
                file.unlink(missing_ok=True)
        for leftover in _leftovers(self._replaced | set(filter(None, [kept]))) - self._needed:
            leftover.unlink(missing_ok=True)


def is_unfinished(model: Path) -> bool:
    """Whether a save of this model was cut short, so that saving it again would tidy up."""
    data = paths.data_of(model)
    if any(_before_interim(file) != file for file in data):
        return True
    leftovers = _leftovers(data)
    readers = Readers({leftover.parent for leftover in leftovers})
    return any(not readers.of(leftover) for leftover in leftovers)


def _leftovers(data: Collection[Path]) -> set[Path]:
    """Returns the interim files that interrupted saves have left beside these data files."""
    found: set[Path] = set()
    for final in map(_before_interim, data):
        found.update(final.parent.glob(f"{glob.escape(final.name)}{_INTERIM}*"))
    return {file for file in found if file.is_file()}


def _before_interim(file: Path) -> Path:
    """Returns the data file that an interim file stands in for, if that exists, or else `file`."""
    final = Path(_INTERIM_SUFFIX.sub("", str(file)))
    return final if final.is_file() else file
