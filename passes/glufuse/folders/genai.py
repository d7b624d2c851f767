"""onnxruntime-genai's configuration, which has to name the library."""

from __future__ import annotations

import contextlib
import copy
import json
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from glufuse import session_options
from glufuse.errors import GlufuseError, first_line, writing
from glufuse.files import copying, paths, references
from glufuse.library import LIBRARY_NAMES, copy_library

Keys = tuple[str | int, ...]  # from the outermost JSON value to an inner one

CONFIG = "genai_config.json"
_OPTIONS, _LIBRARY = "session_options", "custom_ops_library"
# A part of the model that has no options of its own takes the decoder's.
_DECODER = ("model", "decoder")
# A file that we write ends in a line of one space if the decoder had no options before. That tells
# `restore` to take them out again, and adds no value to the file.
_ADDED_OPTIONS = b"\n \n"
_CPU_NAMES = ("cpu", "cpuexecutionprovider")


class Config:
    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / CONFIG
        try:
            text = self._path.read_bytes()
            self.values, self._has_added_options = json.loads(text), text.endswith(_ADDED_OPTIONS)
            self._saved = json.dumps(self.values)
            sections = self._sections()
        except OSError as error:
            raise GlufuseError(f"cannot read '{self._path}': {error.strerror}") from error
        except (RecursionError, ValueError) as error:
            raise GlufuseError(f"'{self._path}' is not JSON: {first_line(error)}") from error
        if _DECODER not in sections:
            raise GlufuseError(f"'{self._path}' has no model.decoder")
        if not all(isinstance(part.get(_OPTIONS, {}), dict) for part in sections.values()):
            raise GlufuseError(f"'{self._path}' has {_OPTIONS} that are not an object")

    def _sections(self) -> dict[Keys, dict[str, Any]]:
        """Returns the decoder's JSON object, and each other one that names a model file."""
        objects = _objects(self.values, ())
        return {keys: part for keys, part in objects if keys == _DECODER or _filenames(part)}

    def _options(self) -> dict[Keys, dict[str, Any]]:
        """Returns the `session_options` of each section that has them, by the section's keys."""
        return {keys: part[_OPTIONS] for keys, part in self._sections().items() if _OPTIONS in part}

    def _parts_of(self, model: Path) -> list[dict[str, Any]]:
        """The sections that name this model."""
        parts = []
        for part in self._sections().values():
            named = {paths.entry(self.folder / name) for name in _filenames(part)}
            if paths.entry(model) in named:
                parts.append(part)
        return parts

    def names(self, model: Path) -> bool:
        return bool(self._parts_of(model))

    def effects(self, model: Path) -> session_options.Effects:
        """Returns the effects of this model's own session options and of the decoder's."""
        effects: dict[session_options.Effect, str] = {}
        for part in (self._sections()[_DECODER], *self._parts_of(model)):
            effects |= session_options.effects_of(_entries(part.get(_OPTIONS, {})).get)
        return effects

    def shared_initializers(self) -> set[str]:
        """The weights that genai supplies itself, from ranges of a data file."""
        names = set()
        for keys, entry in _objects(self.values, ()):
            if "shared_initializers" in keys and "name" in entry:
                names.add(str(entry["name"]))
        return names

    @property
    def obstacle(self) -> str | None:
        """Why genai would run an optimized model more slowly than before, or not at all."""
        for options in self._options().values():
            if options.get(_LIBRARY) and not _is_ours(options[_LIBRARY]):
                return f"{CONFIG} names another custom-op library, and genai loads only one"
            if _entries(options).get(session_options.DATA_FOLDER):
                return f"{CONFIG} sets {session_options.DATA_FOLDER}, where our data would not be"
            for keys, _ in _objects(options.get("provider_options"), ()):
                if len(keys) == 2 and str(keys[1]).lower() not in _CPU_NAMES:
                    return f"{CONFIG} runs it on {keys[1]}, not on the CPU"
        return None

    @property
    def _library(self) -> Path | None:
        name = self._options().get(_DECODER, {}).get(_LIBRARY)
        return self.folder / str(name) if _is_ours(name) else None

    @property
    def has_library(self) -> bool:
        return self._library is not None and self._library.is_file() and not self.links_to_library

    @property
    def links_to_library(self) -> bool:
        """Whether the library is a link out of the folder, which genai refuses.

        The Hugging Face cache has such links.
        """
        if self._library is None or not self._library.is_symlink():
            return False
        return not Path(os.path.realpath(self._library)).is_relative_to(self.folder.resolve())

    def add_library(self) -> None:
        """Copies the library into the folder, and names it in each `session_options`.

        genai looks for a bare name beside the configuration, so the folder can still be moved.
        """
        name = copy_library(self.folder).name
        if _DECODER not in self._options():
            self._sections()[_DECODER][_OPTIONS], self._has_added_options = {}, True
        for options in self._options().values():
            options[_LIBRARY] = name
        self._save()

    def follow(self, other: Config) -> None:
        """Rewrites this configuration with the values of `other`, and keeps the library in it."""
        self.values, self._has_added_options = copy.deepcopy(other.values), other._has_added_options
        self.add_library()

    def remove_library(self) -> None:
        self.forget_library()
        self._save()
        with writing(self.folder):
            for name in LIBRARY_NAMES.values():
                (self.folder / name).unlink(missing_ok=True)

    def forget_library(self) -> None:
        """Removes our library from `values`, without changing the file."""
        for keys, part in self._sections().items():
            if not _is_ours(part.get(_OPTIONS, {}).get(_LIBRARY)):
                continue
            del part[_OPTIONS][_LIBRARY]
            if keys == _DECODER and self._has_added_options and not part[_OPTIONS]:
                del part[_OPTIONS]
        self._has_added_options = False

    def without_library(self) -> str:
        """A text that is equal for configurations that differ only in our library."""
        self.forget_library()
        decoder = self._sections()[_DECODER]
        if decoder.get(_OPTIONS) == {}:
            del decoder[_OPTIONS]
        return json.dumps(self.values)

    def _save(self) -> None:
        if json.dumps(self.values) == self._saved:
            return
        text = json.dumps(self.values, indent=4, ensure_ascii=False)
        ending = _ADDED_OPTIONS if self._has_added_options else b"\n"
        with writing(self._path):
            copying.rewrite(self._path, text.encode(errors="backslashreplace") + ending)


def config_of(model: Path) -> Config | None:
    """Returns the configuration beside the model, or None if none can be read."""
    try:
        return Config(model.parent)
    except GlufuseError:
        return None


def config_naming(model: Path) -> Config | None:
    """Returns the nearest configuration, beside the model or above it, that names the model."""
    for folder in paths.entry(model).parents:
        with contextlib.suppress(GlufuseError):
            if (config := Config(folder)).names(model):
                return config
    return None


def _filenames(part: dict[str, Any]) -> list[str]:
    """Returns the model files that a section names.

    Some kinds of model have several in one section, under keys such as `encoder_filename`.
    """
    names = [str(part["filename"])] if "filename" in part else []
    for key, name in part.items():
        if key.endswith("_filename") and str(name).lower().endswith(".onnx"):
            names.append(name)
    return [name for name in names if references.is_a_path(name)]


def _entries(options: dict[str, Any]) -> dict[str, str]:
    """Returns the configuration entries that genai makes of a `session_options` object.

    It passes on any key as an entry. Older versions have the object `config_entries` for them.
    """
    nested = options.get("config_entries")
    entries = {**options, **(nested if isinstance(nested, dict) else {})}
    return {key: str(value) for key, value in entries.items()}


def _is_ours(library: object) -> bool:
    return PureWindowsPath(str(library)).name in LIBRARY_NAMES.values()


def _objects(value: Any, keys: Keys) -> Iterator[tuple[Keys, dict[str, Any]]]:
    if isinstance(value, dict):
        yield keys, value
        for key, inner in value.items():
            yield from _objects(inner, (*keys, key))
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _objects(inner, (*keys, index))
