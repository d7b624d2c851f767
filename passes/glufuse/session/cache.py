"""A cache of optimized models that outlive their session.

Each entry is a folder, named by a digest of the source, the options and the software's versions.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import io
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from glufuse import files
from glufuse.errors import GlufuseError
from glufuse.files import locks, paths, references, scratch
from glufuse.files.trees import is_cache, mark_as_cache
from glufuse.fusion.options import Options
from glufuse.library import library_path
from glufuse.report import Report, report_from_dict
from glufuse.session.digests import DIGEST, Digests, digest_of, read_sealed, write_sealed
from glufuse.session.held import HeldModel

MODEL, _MANIFEST = "model.onnx", "manifest"
_SIZE_VARIABLE, _DEFAULT_BYTES = "GLUFUSE_CACHE_BYTES", 20 * 10**9


@dataclass(frozen=True)
class Entry:
    report: Report
    constant_names: list[str]  # the names of the source's constants
    was_fused: bool  # whether the source had fused nodes already
    absorbed_names: list[str]  # the constants that those nodes hold
    conflict: str | None  # an option that those nodes do not follow
    needs_library: bool
    model: HeldModel | None = None  # None if the source runs as it is


class Cache:
    """Finds and stores the cache entry of one model with one set of options."""

    def __init__(
        self, folder: Path, source: Path | bytes, data_folder: Path | None, options: Options
    ) -> None:
        self._folder, self._digests = folder, Digests(folder / "digests")
        self._source = source
        # ONNX Runtime would look for our data file in the options' folder too, so we write none.
        self._is_inline = data_folder is not None
        beside = source.parent if isinstance(source, Path) else Path()
        self._data_folder = Path(os.path.realpath(data_folder or beside))
        self.data_files: list[Path] = []
        self._content = self._work_out_content()
        changes = options.precision, options.accuracy_level, options.logits, options.unpad
        settings = sorted(options.skip), changes, sorted(options.effects.values())
        self._key = digest_of(self._content, settings, self._is_inline, self._versions())
        self._place = (
            digest_of(paths.entry(source), self._data_folder) if isinstance(source, Path) else None
        )

    def _work_out_content(self) -> str:
        source = self._source
        if isinstance(source, Path):
            model = self._digests.of(source)
        else:
            model = hashlib.sha256(source).hexdigest()
        found = (
            Path(os.path.normpath(self._data_folder / name)) for name in self._data_names(model)
        )
        # Loading refuses a model whose data is missing or lies outside the folder.
        self.data_files = [p for p in found if p.is_relative_to(self._data_folder) and p.is_file()]
        data = [(p.relative_to(self._data_folder), self._digests.of(p)) for p in self.data_files]
        return digest_of(model, data)

    def _data_names(self, model: str) -> list[str]:
        def search() -> str:
            if isinstance(self._source, Path):
                return json.dumps(sorted(references.in_any_format(self._source)))
            return json.dumps(sorted(references.in_stream(io.BytesIO(self._source))))

        return list(json.loads(self._digests.remembered(("data files", model), search)))

    def _versions(self) -> object:
        """Identifies this build of glufuse, and ONNX Runtime, on which the fusions depend too.

        The code is hashed because two builds can have one version number.
        """
        package = Path(__file__).parent.parent
        sources = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(package.rglob("*.py")))))
        library = self._digests.of(Path(library_path()))
        return importlib.metadata.version("glufuse"), sources.hexdigest(), library, ort.__version__

    def find(self) -> Entry | None:
        """Returns the cached entry, or None if there is none or it is damaged."""
        place = self._folder / self._key
        if (manifest := _read_manifest(place)) is None:
            return None
        with contextlib.suppress(OSError):
            if all(self._digests.of(place / name) == d for name, d in manifest["files"].items()):
                held = [place / name for name in manifest["files"]]
                model = HeldModel(place / MODEL, held) if held else None
                with contextlib.suppress(OSError):  # a cache may be read-only
                    os.utime(place / _MANIFEST)
                return Entry(report_from_dict(manifest["report"]), **manifest["entry"], model=model)
        return None

    def keep(self, loaded: files.Loaded, entry: Entry) -> Entry | None:
        """Stores an entry, and returns it as `find` would.

        Returns None if the source changed while it was being read.
        """
        limit = _size_limit()
        if entry.report.has_changed and entry.report.weight_bytes_after > limit:
            raise GlufuseError(f"the model is larger than {_SIZE_VARIABLE}, which is {limit}")
        self._folder.mkdir(parents=True, exist_ok=True)
        scratch.remove_abandoned(self._folder)
        with scratch.folder_in(self._folder) as staging:
            (staged := staging / "new").mkdir()
            self._write(staged, loaded, entry)
            is_keyed = loaded.data_files <= set(map(paths.entry, self.data_files))
            if not is_keyed or self._work_out_content() != self._content:
                return None
            # Another process may have been faster, and be loading its entry.
            with locks.locked(self._folder, exclusive=True):
                if self.find() is None:
                    with contextlib.suppress(FileNotFoundError):
                        (self._folder / self._key).rename(staging / "damaged")
                    staged.rename(self._folder / self._key)
                kept = self.find()
                for place in self._unwanted(limit):
                    with contextlib.suppress(OSError):  # Windows moves nothing that is open
                        place.rename(staging / place.name)
                self._digests.forget_oldest()
        return kept

    def _unwanted(self, limit: int) -> Iterator[Path]:
        """Yields the entries to evict.

        Those are the entries of this file's older versions, and the least recently used ones past
        the size limit.
        """
        entries = [place for place in self._folder.iterdir() if _is_entry(place)]
        entries.sort(key=lambda place: (place / _MANIFEST).stat().st_mtime_ns, reverse=True)
        total = 0
        for place in entries:
            manifest = _read_manifest(place) or {}
            is_same_file = self._place is not None and manifest.get("place") == self._place
            size = sum(file.stat().st_size for file in place.iterdir())
            if (is_same_file and manifest["content"] != self._content) or total + size > limit:
                yield place
            else:
                total += size

    def _write(self, place: Path, loaded: files.Loaded, entry: Entry) -> None:
        if entry.report.has_changed:
            # ONNX Runtime maps a data file, which is faster than parsing the weights.
            files.save(loaded.model, place / MODEL, external=not self._is_inline, source=loaded)
        manifest = {
            "files": {path.name: self._digests.of(path) for path in place.iterdir()},
            "place": self._place,
            "content": self._content,
            "report": entry.report.to_dict(),
            "entry": {k: v for k, v in vars(entry).items() if k not in ("report", "model")},
        }
        write_sealed(place / _MANIFEST, json.dumps(manifest), self._key)
        mark_as_cache(place)  # not the whole folder, which may hold the caller's files too


def _size_limit() -> int:
    text = os.environ.get(_SIZE_VARIABLE) or str(_DEFAULT_BYTES)
    if not text.isdecimal():
        raise GlufuseError(f"{_SIZE_VARIABLE} must be a number of bytes, not '{text}'")
    return int(text)


def _is_entry(place: Path) -> bool:
    """Whether a path is one of our entries. The cache's folder may hold the caller's files too."""
    return bool(DIGEST.fullmatch(place.name)) and is_cache(place) and (place / _MANIFEST).is_file()


def _read_manifest(place: Path) -> dict[str, Any] | None:
    text = read_sealed(place / _MANIFEST, place.name)
    return None if text is None else dict(json.loads(text))
