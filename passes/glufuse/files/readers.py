"""Which files are read by name as a model's weights, and by whom.

A model can name data only in or below its own folder. So every reader of a file is in that file's
folder or in one above it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from glufuse.files import paths, references, scratch


class Readers:
    """Finds the models and configurations that read weights from the files in some folders.

    All paths are directory entries, as `paths.entry` gives them.
    """

    def __init__(self, places: Iterable[Path]) -> None:
        self._by_file: dict[Path, set[Path]] = defaultdict(set)
        self.are_all_known = True
        own = {place.resolve() for place in places}
        for folder in {above for place in own for above in _upward(place)}:
            try:
                candidates = list(folder.iterdir())
            except FileNotFoundError:
                continue
            except OSError:
                # A folder above that cannot be listed, such as /home, is not this user's.
                self.are_all_known &= folder not in own
                continue
            for candidate in candidates:
                self._examine(candidate)

    def _examine(self, candidate: Path) -> None:
        try:
            names = references.in_any_format(candidate) if candidate.is_file() else set()
        except FileNotFoundError:  # it was deleted meanwhile
            return
        except OSError:
            self.are_all_known &= ".onnx" not in candidate.name
            return
        for name in names:
            for link in paths.link_chain(candidate.parent / name):
                self._by_file[link].add(candidate)

    def of(self, file: Path) -> set[Path]:
        return self._by_file.get(file, set())

    def files_of_others(self, model: Path) -> set[Path]:
        """Returns the data files that have a reader other than this model or a link to it."""
        needed = set()
        for file, readers in self._by_file.items():
            if any(model not in paths.link_chain(reader) for reader in readers):
                needed.add(file)
        return needed


def _upward(folder: Path) -> list[Path]:
    """Returns a folder and those above it, stopping short of any of our temporary folders.

    No model outside a temporary folder knows its random name.
    """
    chain = []
    for above in (folder, *folder.parents):
        if scratch.is_scratch(above.name):
            break
        chain.append(above)
    return chain
