"""onnxruntime-genai's configuration, which has to name the library."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from glufuse import session_options
from glufuse.clients import json_text
from glufuse.clients.json_text import Keys
from glufuse.errors import GlufuseError, first_line, writing
from glufuse.files import copying, folders, references
from glufuse.runtime.library import LIBRARY_NAMES, copy_library

CONFIG = "genai_config.json"
_OPTIONS, _LIBRARY = "session_options", "custom_ops_library"
# A part of the model that has no options of its own takes the decoder's.
_DECODER = ("model", "decoder")
_CPU_NAMES = ("cpu", "cpuexecutionprovider")


class Config:
    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, folder / CONFIG
        try:
            self.text = self._path.read_bytes().decode()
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
        """The decoder, and each other part that has a file."""
        objects = _objects(json.loads(self.text.encode()), ())
        return {keys: part for keys, part in objects if keys == _DECODER or _filenames(part)}

    def _options(self) -> dict[Keys, dict[str, Any]]:
        """By the section that has them."""
        return {keys: part[_OPTIONS] for keys, part in self._sections().items() if _OPTIONS in part}

    def _parts_of(self, model: Path) -> list[dict[str, Any]]:
        """The sections that name this model."""
        parts = []
        for part in self._sections().values():
            named = {folders.entry(self.folder / name) for name in _filenames(part)}
            if folders.entry(model) in named:
                parts.append(part)
        return parts

    def names(self, model: Path) -> bool:
        return bool(self._parts_of(model))

    def effects(self, model: Path) -> session_options.Effects:
        """Of the options that genai runs this model with: its own, and the decoder's."""
        effects: dict[session_options.Effect, str] = {}
        for part in (self._sections()[_DECODER], *self._parts_of(model)):
            effects |= session_options.effects_of(_entries(part.get(_OPTIONS, {})).get)
        return effects

    def shared_initializers(self) -> set[str]:
        """The weights that genai supplies itself, from ranges of a data file."""
        names = set()
        for keys, entry in _objects(json.loads(self.text.encode()), ()):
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
        """genai refuses a library that links out of the folder, as in the Hugging Face cache."""
        if self._library is None or not self._library.is_symlink():
            return False
        return not Path(os.path.realpath(self._library)).is_relative_to(self.folder.resolve())

    def add_library(self) -> None:
        """genai looks for a bare name beside the configuration, so the folder can move."""
        name = copy_library(self.folder).name
        self.forget_library()
        options = self._options()
        for keys, present in options.items():
            if _LIBRARY in present:  # and is empty
                self.text = json_text.remove(self.text, (*keys, _OPTIONS), _LIBRARY)
            self.text = json_text.add(self.text, (*keys, _OPTIONS), _LIBRARY, json.dumps(name))
        if _DECODER not in options:
            self.text = json_text.add(self.text, _DECODER, _OPTIONS, _own_options(name))
        self._save()

    def follow(self, other: Config) -> None:
        """Takes the other's text, and keeps the library."""
        self.text = other.text
        self.add_library()

    def remove_library(self) -> None:
        self.forget_library()
        self._save()
        with writing(self.folder):
            for name in LIBRARY_NAMES.values():
                (self.folder / name).unlink(missing_ok=True)

    def forget_library(self) -> None:
        """In `text` alone."""
        for keys, options in self._options().items():
            if not _is_ours(options.get(_LIBRARY)):
                continue
            if json_text.spelling(self.text, (*keys, _OPTIONS)) == _own_options(options[_LIBRARY]):
                self.text = json_text.remove(self.text, keys, _OPTIONS)
            else:
                self.text = json_text.remove(self.text, (*keys, _OPTIONS), _LIBRARY)

    def _save(self) -> None:
        with writing(self._path):
            if self._path.read_bytes() != self.text.encode():
                copying.rewrite(self._path, self.text.encode())


def config_of(model: Path) -> Config | None:
    """The one beside the model, if it can be read."""
    try:
        return Config(model.parent)
    except GlufuseError:
        return None


def config_naming(model: Path) -> Config | None:
    """The nearest one, beside the model or above it, that runs this model."""
    for folder in folders.entry(model).parents:
        with contextlib.suppress(GlufuseError):
            if (config := Config(folder)).names(model):
                return config
    return None


def _filenames(part: dict[str, Any]) -> list[str]:
    """Some kinds of model have several in one section, under keys such as `encoder_filename`."""
    names = [str(part["filename"])] if "filename" in part else []
    for key, name in part.items():
        if key.endswith("_filename") and str(name).lower().endswith(".onnx"):
            names.append(name)
    return [name for name in names if references.is_a_path(name)]


def _entries(options: dict[str, Any]) -> dict[str, str]:
    """genai passes on any key as a configuration entry. Older versions have an object for them."""
    nested = options.get("config_entries")
    entries = {**options, **(nested if isinstance(nested, dict) else {})}
    return {key: str(value) for key, value in entries.items()}


def _own_options(library: str) -> str:
    """The spaces tell these from empty options that were there before."""
    return f'{{ "{_LIBRARY}": {json.dumps(library)} }}'


def _is_ours(library: object) -> bool:
    return PureWindowsPath(str(library)).name in LIBRARY_NAMES.values()


def _objects(value: Any, keys: Keys) -> Iterator[tuple[Keys, dict[str, Any]]]:
    if isinstance(value, dict):
        yield keys, value
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _objects(inner, (*keys, key))
