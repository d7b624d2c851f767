"""Taking each model of a folder to the same place in another, or in itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from glufuse import files
from glufuse.clients import genai
from glufuse.errors import GlufuseError, writing
from glufuse.files import trees
from glufuse.related import is_same_file, require_related
from glufuse.report import Progress


class FolderWork:
    """Whatever can be wrong with the input is found before anything is written."""

    def __init__(
        self, source: Path, destination: Path | None, progress: Progress, *, may_update: bool
    ) -> None:
        """`may_update` lets the source's newer files replace a result's, with a warning."""
        self._destination, self._progress = destination, progress
        self._is_in_place = destination is not None and destination.resolve() == source.resolve()
        without = None if self._is_in_place else destination
        self.tree = trees.Tree.read(source, without).require_models()
        places = [other.parent for other in self.tree.others if other.name == genai.CONFIG]
        self._configs = {place: genai.Config(source / place) for place in places}
        self._root: Path | None = None  # of the result, while it is written
        self.warnings = self.tree.warnings
        if destination and not self._is_in_place and destination.is_dir():
            existing = trees.Tree.read(destination)
            for name in require_related(self.tree, existing, may_update=may_update):
                self.warnings.append(f"'{destination / name}' is replaced by the input's newer one")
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
                if not is_same_file(self.tree.root / other, self._root / other):
                    self._carry(other, self._root)
            yield

    @property
    def is_writing(self) -> bool:
        return self._root is not None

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

    def _carry(self, other: Path, root: Path) -> None:
        old = genai.config_of(root / other) if other.name == genai.CONFIG else None
        # The models there need the library at all times, unless they are about to be plain.
        if old and old.has_library and not self._configs[other.parent].obstacle:
            old.follow(self._configs[other.parent])
        else:
            self.tree.carry(other, root)


@contextlib.contextmanager
def naming(model: Path) -> Iterator[None]:
    """An error says which of a folder's models it is about."""
    try:
        yield
    except GlufuseError as error:
        if f"{model}'" in str(error):
            raise
        raise GlufuseError(f"{model}: {error}") from error
