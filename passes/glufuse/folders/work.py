"""Writing each model of a folder to the same relative path in another folder, or in place."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from glufuse import files
from glufuse.errors import GlufuseError, writing
from glufuse.files import copying, paths, placing, scratch, trees
from glufuse.files.readers import Readers
from glufuse.folders import genai, likeness
from glufuse.folders.overwriting import is_same_file, require_no_other_readers, require_replaceable
from glufuse.fusion import records
from glufuse.fusion.options import Options
from glufuse.graph.editing import holds_fused_nodes
from glufuse.progress import Progress


class FolderWork:
    """The file handling of one `optimize` or `restore` of a folder.

    Whatever can be wrong with the input is found before anything is written.
    """

    def __init__(
        self,
        source: Path,
        destination: Path | None,
        progress: Progress,
        options: Options | None,
        *,
        force: bool,
    ) -> None:
        """`options` are those of `optimize`, or None to restore."""
        self.destination, self._progress = destination, progress
        self._optimizes = options is not None
        self.is_in_place = destination is not None and destination.resolve() == source.resolve()
        without = None if self.is_in_place else destination
        self.tree = trees.Tree.read(source, without).require_models()
        places = [other.parent for other in self.tree.others if other.name == genai.CONFIG]
        self._configs = {place: genai.Config(source / place) for place in places}
        self._root: Path | None = None  # the folder that the result is being written to
        self._read_from_above: set[Path] = set()
        self.warnings = self.tree.warnings
        if destination and not self.is_in_place:
            require_no_other_readers(self.tree, destination)
            if destination.is_dir() and not force:
                for name in require_replaceable(self.tree, trees.Tree.read(destination), options):
                    self.warnings.append(
                        f"'{destination / name}' is replaced by the input's newer one"
                    )
        self._contents: dict[Path, str] = {}
        if destination and len(self.tree.models) > 1:
            for model in self.tree.models:
                with naming(model):
                    loaded = self.load(model)
                if options and not self.is_in_place:
                    self._contents[model] = likeness.content_of(loaded)

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """Prepares the destination, with the files other than models carried over."""
        if self.destination is None:
            yield
            return
        with trees.filling(self.destination) as root:
            self._root = root = root.resolve()
            for folder in {name.parent for name in (*self.tree.models, *self.tree.others)}:
                scratch.remove_abandoned(root / folder)
            if not self.is_in_place:
                self._note_readers_above(self.destination.resolve(), root)
                self._carry_others(root)
            yield

    def _note_readers_above(self, destination: Path, root: Path) -> None:
        """Notes the files in a new destination that models in the folders above it read.

        A new folder is filled under a temporary name, where those readers would not be found.
        """
        for file in Readers([destination.parent]).files_of_others(destination):
            if root != destination and file.is_relative_to(destination):
                self._read_from_above.add(root / file.relative_to(destination))

    def _carry_others(self, root: Path) -> None:
        source = self.tree.root
        changed = [
            name for name in self.tree.others if not is_same_file(source / name, root / name)
        ]
        self._release({paths.entry(root / name) for name in changed}, root)
        for done, other in enumerate(changed):
            self._progress("Copying", done, len(changed))
            self._carry(other, root)
        # `_release` may have removed a file that was equal to the source's, only because it read
        # data that has now been replaced.
        for other in self.tree.others:
            if not os.path.lexists(root / other):
                self._carry(other, root)

    def _release(self, targets: set[Path], root: Path) -> None:
        """Makes sure that nothing in `root` reads the `targets`, which are about to be replaced.

        A model is saved with its data elsewhere, and any other reader is removed. So nothing reads
        the wrong data even if the work stops halfway.
        """
        for model in self.tree.models:
            if targets & paths.data_of(root / model):
                files.save_like(files.load(root / model), root / model, self._progress, targets)
        for other in self.tree.others:
            if any(map(Path.exists, targets & trees.read_by(root / other))):
                with writing(root / other):
                    (root / other).unlink()

    @property
    def is_writing(self) -> bool:
        return self._root is not None

    def progress_of(self, model: Path) -> Progress:
        return lambda step, done, total: self._progress(f"{step} {model}", done, total)

    def load(self, model: Path) -> files.Loaded:
        self.progress_of(model)("Loading", 0, 0)
        return files.load(self.tree.root / model)

    def save(self, model: Path, loaded: files.Loaded, *, has_changed: bool) -> list[str]:
        """Writes one model to the destination, if that is needed, and returns any warnings."""
        if self._root is None:
            return []
        path = self._root / model
        is_a_result = holds_fused_nodes(loaded.model) or (has_changed and self._optimizes)
        if self.is_in_place:
            if not has_changed and not placing.is_unfinished(path):
                return []
            if is_a_result and not records.origin(loaded.model).content:
                records.set_origin(loaded.model, records.Origin("", likeness.content_of(loaded)))
        elif is_a_result:
            content = self._contents.get(model) or likeness.content_of(loaded)
            siblings = tuple(digest for name, digest in self._contents.items() if name != model)
            origin = records.Origin(likeness.place_of(loaded), content, siblings)
            records.set_origin(loaded.model, origin)
        elif not has_changed and self._copy(model, loaded, self._root):
            return []
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        return files.save_like(loaded, path, self.progress_of(model), self._read_from_above)

    def _copy(self, model: Path, loaded: files.Loaded, root: Path) -> bool:
        """Copies a model and its data files byte for byte.

        Returns False, with nothing copied, if the data files cannot keep their names under `root`.
        """
        source = self.tree.root.resolve()
        if not all(file.is_relative_to(source) for file in loaded.data_files):
            return False
        names = [file.relative_to(source) for file in sorted(loaded.data_files)]
        targets = {paths.entry(root / name) for name in names}
        missing = [name for name in names if not is_same_file(source / name, root / name)]
        readers = Readers({(root / name).parent for name in missing})
        for name in missing:
            target = paths.entry(root / name)
            if os.path.lexists(target) or readers.of(target) or target in self._read_from_above:
                return False
        if not paths.data_of(root / model) <= targets:
            return False
        for name in (*missing, model):
            with writing(root / name):
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                copying.copy(source / name, root / name)
        return True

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
    """Puts the model's path in front of the message of a GlufuseError that does not name it."""
    try:
        yield
    except GlufuseError as error:
        if f"{model}'" in str(error):
            raise
        raise GlufuseError(f"{model}: {error}") from error
