"""The two models of a comparison, from two files or two folders."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glufuse import files, library
from glufuse.compare.inputs import Feeds, Given, Inputs, read_arrays, require_taken
from glufuse.compare.language import UnusualDecoder, language_of
from glufuse.compare.tolerances import arithmetic_of
from glufuse.errors import GlufuseError, first_line, reading_a_model
from glufuse.families import FAMILIES
from glufuse.files.trees import Tree
from glufuse.fusion import last_logits, records
from glufuse.graph.editing import holds_fused_nodes
from glufuse.unpadding.masks import MASK_NAMES


class LoadedModel:
    """What a comparison needs of one model, without its weights."""

    @reading_a_model()
    def __init__(self, path: Path, dims: Mapping[str, int], seed: int) -> None:
        model = files.load(path).model
        self.path, self.inputs = path, Inputs(model, dims, seed)
        self.outputs = [value.name or "" for value in model.graph.outputs]
        self.is_fused = holds_fused_nodes(model)
        self.unpadding = records.unpadding(model)
        self.arithmetic = arithmetic_of(model)
        self.language, self.why_no_language = None, None
        try:
            self.language = language_of(model, self.inputs)
        except UnusualDecoder as error:
            self.why_no_language = str(error)
        decoder = last_logits.find_decoder(model, FAMILIES)
        self.gives_last_logits = decoder is not None and decoder.gives_one_token

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's errors share no base class
            cause = first_line(error)
            raise GlufuseError(f"ONNX Runtime cannot run '{self.path}': {cause}") from error

    def open(self, threads: int) -> Opened:
        with self.running():
            options = library.session_options(plugin=True, threads=threads)
            return Opened(self, library.open_session(self.path, options))


@dataclass(frozen=True)
class Opened:
    """A model with its session. Calling it runs the model, and returns the outputs by name."""

    model: LoadedModel
    session: Any

    @functools.cached_property
    def _names(self) -> list[str]:
        return [output.name for output in self.session.get_outputs()]

    def __call__(self, feeds: Feeds) -> dict[str, Any]:
        with self.model.running():
            return dict(zip(self._names, library.run(self.session, feeds), strict=True))


@dataclass(frozen=True)
class Pair:
    name: str
    a: LoadedModel
    b: LoadedModel
    given: Feeds  # the inputs that the user gave

    @property
    def is_unpadded(self) -> bool:
        return bool(self.a.unpadding.mask or self.b.unpadding.mask)

    @property
    def mask(self) -> str | None:
        """The name of the input that is zero for padding, if there is one."""
        masks = {x.name for x in self.a.inputs.needed if x.dims and len(x.dims) == 2}
        names = self.b.unpadding.mask, self.a.unpadding.mask, *MASK_NAMES
        return next((name for name in names if name in masks), None)


def find_pairs(a: Path, b: Path, given: Given, dims: Mapping[str, int], seed: int) -> list[Pair]:
    arrays, pairs = read_arrays(given), []
    for name, paths in _paths(a, b).items():
        first, second = (LoadedModel(path, dims, seed) for path in paths)
        pairs.append(Pair(name, first, second, first.inputs.among(arrays, given)))
    require_taken([pair.a.inputs for pair in pairs], arrays, given)
    return pairs


def _paths(a: Path, b: Path) -> dict[str, tuple[Path, Path]]:
    first, second = _models(a, b), _models(b, a)
    if len(first) == len(second) == 1:
        second = dict(zip(first, second.values(), strict=True))
    if a.is_dir() and b.is_dir():
        unshared = sorted(first.keys() ^ second.keys())
    else:  # a file is paired with the folder's model of the same name
        unshared = sorted(min(first, second, key=len).keys() - max(first, second, key=len).keys())
    if unshared:
        raise GlufuseError(f"only one of '{a}' and '{b}' has the model '{unshared[0]}'")
    return {name: (path, second[name]) for name, path in first.items() if name in second}


def _models(path: Path, other: Path) -> dict[str, Path]:
    if not path.is_dir():
        return {path.name: path}
    models = Tree.read(path, without=other if other.is_dir() else None).require_models().models
    return {model.as_posix(): path / model for model in models}
