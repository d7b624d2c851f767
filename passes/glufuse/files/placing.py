"""Putting a finished model and its data file into their folder, whole at every instant.

A data file that another model refers to is never overwritten or deleted. Tools fetch a data file by
its conventional name, so where the replaced model holds that name, the switch takes two steps: to
the new data under a second name, and from there to a copy under the first. A hard link would save
the copy, but onnx refuses to load a data file that has two.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from glufuse.errors import GlufuseError
from glufuse.files import folders
from glufuse.files.reading import Loaded

_INTERIM = ".next"
_INTERIM_SUFFIX = re.compile(rf"{re.escape(_INTERIM)}\d*$")
# What follows the model's name in a data file's, if that is a number or a digest of ours.
_NUMBERED = r"\.(\d+|[0-9a-f]{12})[._]data"
_OWNER_READS_AND_WRITES = 0o600


def require_writable(path: Path) -> None:
    """Fail before the work rather than after it."""
    if path.is_dir():
        raise GlufuseError(f"cannot write '{path}': it is a folder")
    if path.exists() and not path.is_file():
        raise GlufuseError(f"cannot write '{path}': it is not a regular file")
    if not path.parent.is_dir():
        raise GlufuseError(f"cannot write '{path}': its folder does not exist")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Placement:
    """Made and used under the folder's lock."""

    def __init__(self, path: Path, source: Loaded | None) -> None:
        self._path, self._source = folders.entry(path), source
        self._replaced = folders.data_of(self._path)
        self._needed = folders.data_of_others(self._path)
        data_files = source.data_files if source else frozenset()
        chain = folders.link_chain(source.path) if source and source.path else []
        self._source_files, self._is_in_place = [*data_files, *chain], self._path in chain
        source_data = {link for file in data_files for link in folders.link_chain(file)}
        if self._path in self._needed | source_data:
            raise GlufuseError(f"cannot write '{path}': it holds a model's weights")
        if not self._is_in_place:
            self._needed |= source_data
        self.warnings: list[str] = []

    def put_inline(self, model: Path) -> None:
        self._move(model, self._path, self._path)
        self._delete_replaced_data(None)

    def put_external(self, data: Path, write_model: Callable[[str], Path]) -> None:
        """`write_model` stages a model that refers to a data file of the given name."""
        wanted = next(self._data_names())
        final = self._first_free(self._data_names())
        if final.name != wanted:
            self.warnings.append(f"'{wanted}' is in use, so the weights are in '{final.name}'")
        model = write_model(final.name)
        # Both files are as private as those that they replace.
        like = next(filter(Path.exists, [final, *sorted(self._replaced)]), self._path)
        if final not in self._replaced:
            self._move(data, final, like)
            self._move(model, self._path, self._path)
            self._delete_replaced_data(final)
            return
        names = (f"{final.name}{_INTERIM}{n or ''}" for n in itertools.count())
        interim = self._first_free(
            name for name in names if final.with_name(name) not in self._replaced
        )
        first = write_model(interim.name)
        shutil.copyfile(data, copy := data.with_suffix(".copy"))
        sync(copy)
        self._move(data, interim, like)
        self._move(first, self._path, self._path)
        self._move(copy, final, like)
        self._move(model, self._path, self._path)
        interim.unlink()
        self._delete_replaced_data(final)

    def _data_names(self) -> Iterator[str]:
        """From the best on."""
        files = sorted(self._source.data_files) if self._source else []
        names = [_INTERIM_SUFFIX.sub("", file.name) for file in files]
        if self._is_in_place and len(files) == 1 and files[0].parent == self._path.parent:
            is_ours = re.fullmatch(re.escape(self._path.name) + _NUMBERED, names[0])
            yield from [] if is_ours else names
        suffix = "_data" if any(name.endswith("_data") for name in names) else ".data"
        yield self._path.name + suffix
        yield from (f"{self._path.name}.{number}{suffix}" for number in itertools.count(2))

    def _first_free(self, names: Iterator[str]) -> Path:
        """A file there that no model needs, and that is no model, is an earlier output's."""
        places = (self._path.with_name(name) for name in names)
        return next(
            place
            for place in places
            if place not in self._needed and not place.is_dir() and not folders.is_model(place)
        )

    def _move(self, staged: Path, place: Path, like: Path) -> None:
        """It gets the mode and owner of `like`, or else no more readers than the input has."""
        if like.exists():
            status = like.stat()
            staged.chmod(stat.S_IMODE(status.st_mode))
            with contextlib.suppress(PermissionError):  # only root may give a file away
                os.chown(staged, status.st_uid, status.st_gid)
        else:
            mode = stat.S_IMODE(staged.stat().st_mode)
            for file in filter(Path.exists, self._source_files):
                mode &= file.stat().st_mode | _OWNER_READS_AND_WRITES
            staged.chmod(mode)
        staged.replace(place)
        with contextlib.suppress(OSError):  # not every file system syncs a folder
            sync(place.parent)

    def _delete_replaced_data(self, kept: Path | None) -> None:
        """Models in another folder are out of sight, so its files stay."""
        unused = self._replaced - self._needed - {kept, self._path}
        elsewhere = {file for file in unused if file.parent != self._path.parent}
        self.warnings += [f"'{f}' is no longer used by this model" for f in sorted(elsewhere)[:3]]
        for file in unused - elsewhere:
            if not file.is_dir() and not folders.is_model(file):
                file.unlink(missing_ok=True)
