"""Taking each model of a folder to the same place in another, or in itself."""

from __future__ import annotations

import contextlib
import filecmp
import re
from collections.abc import Iterator
from pathlib import Path

from glufuse import files
from glufuse.clients import genai
from glufuse.errors import GlufuseError, writing
from glufuse.files import folders, trees
from glufuse.graphs import holds_fused_nodes
from glufuse.report import Progress
from glufuse.runtime.library import LIBRARY_NAMES

_DATA_SUFFIX = r"(\.\d+)?[._]data(\.next\d*)?"


class FolderWork:
    """Whatever can be wrong with the input is found before anything is written."""

    def __init__(self, source: Path, destination: Path | None, progress: Progress) -> None:
        self._destination, self._progress = destination, progress
        self._is_in_place = destination is not None and destination.resolve() == source.resolve()
        without = None if self._is_in_place else destination
        self.tree = trees.Tree.read(source, without).require_models()
        places = [other.parent for other in self.tree.others if other.name == genai.CONFIG]
        self._configs = {place: genai.Config(source / place) for place in places}
        self._root: Path | None = None  # of the result, while it is written
        if destination and not self._is_in_place and destination.is_dir():
            self._require_related(trees.Tree.read(destination))
        for model in self.tree.models if destination and len(self.tree.models) > 1 else ():
            with naming(model):
                self.load(model)

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """With the other files carried over."""
        if self._destination is None:
            yield
            return
        with trees.filling(self._destination) as self._root:
            for done, other in enumerate(() if self._is_in_place else self.tree.others):
                self._progress("Copying", done, len(self.tree.others))
                if not self._is_same(other, self._root):
                    self.tree.carry(other, self._root)
            yield

    def progress_of(self, model: Path) -> Progress:
        return lambda step, done, total: self._progress(f"{step} {model}", done, total)

    def load(self, model: Path) -> files.Loaded:
        self.progress_of(model)("Loading", 0, 0)
        return files.load(self.tree.root / model)

    def save(self, model: Path, loaded: files.Loaded, *, has_changed: bool) -> list[str]:
        """Returns warnings."""
        if self._root is None or (self._is_in_place and not has_changed):
            return []
        path = self._root / model
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        return files.save_like(loaded, loaded.model, path, self.progress_of(model))

    def config_of(self, model: Path) -> genai.Config | None:
        path = self.tree.root / model
        return next((config for config in self._configs.values() if config.names(path)), None)

    def add_library(self, config: genai.Config) -> None:
        if self._root:
            genai.Config(self._root / config.folder.relative_to(self.tree.root)).add_library()

    def remove_libraries(self) -> None:
        assert self._root is not None
        for place in self._configs:
            genai.Config(self._root / place).remove_library()

    def _is_same(self, other: Path, root: Path) -> bool:
        """But for the library's entry in genai's configuration."""
        paths = self.tree.root / other, root / other
        if not all(path.is_file() for path in paths):
            return False
        if other.name != genai.CONFIG:
            with writing(paths[1]):
                return filecmp.cmp(*paths, shallow=False)
        texts = set()
        for config in map(genai.config_of, paths):
            if config:
                config.forget_library()
            texts.add(config.text if config else None)
        return len(texts) == 1

    def _require_related(self, existing: trees.Tree) -> None:
        """It may hold an earlier result, or a copy of the source, or a part of either."""
        strangers = [model for model in existing.models if model not in self.tree.models]
        changed = []
        for other in existing.others:
            if other not in self.tree.others:
                strangers += [] if self._may_be_ours(other) else [other]
            elif (existing.root / other).is_file() and not self._is_same(other, existing.root):
                changed.append(other)
        if changed and not strangers and not _is_a_result(existing):
            strangers = changed
        if strangers:
            raise GlufuseError(
                f"cannot write to '{existing.root}': it holds '{strangers[0]}', which is not from "
                f"'{self.tree.root}'; choose a new or empty folder"
            )
        # Saving would replace the file that such a link leads to the input through.
        for model in self.tree.models:
            if folders.entry(existing.root / model) in folders.link_chain(self.tree.root / model):
                raise GlufuseError(f"cannot write '{existing.root / model}': the input links to it")

    def _may_be_ours(self, other: Path) -> bool:
        if other.name in LIBRARY_NAMES.values():
            return True
        patterns = (re.escape(str(model)) + _DATA_SUFFIX for model in self.tree.models)
        return any(re.fullmatch(pattern, str(other)) for pattern in patterns)


def _is_a_result(tree: trees.Tree) -> bool:
    for model in tree.models:
        with contextlib.suppress(GlufuseError):
            if holds_fused_nodes(files.load(tree.root / model).model):
                return True
    return False


@contextlib.contextmanager
def naming(model: Path) -> Iterator[None]:
    """An error says which of a folder's models it is about."""
    try:
        yield
    except GlufuseError as error:
        if f"{model}'" in str(error):
            raise
        raise GlufuseError(f"{model}: {error}") from error
