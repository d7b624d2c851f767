"""Optimized models that outlive their session. An entry is a folder, named by its origins."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import io
import json
import os
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from glufuse import files
from glufuse.files import copying, folders, locks, references
from glufuse.files.trees import mark_as_cache
from glufuse.options import Options
from glufuse.report import Report, report_from_dict
from glufuse.runtime.digests import Digests, digest_of, read_sealed, write_sealed
from glufuse.runtime.library import library_path

MODEL, _MANIFEST = "model.onnx", "manifest"


@dataclass(frozen=True)
class Entry:
    report: Report
    constant_names: list[str]  # of the original
    needs_library: bool
    path: Path | None  # None if nothing was fused


class Cache:
    """The place of one model, with one set of options."""

    def __init__(
        self, folder: Path, source: Path | bytes, data_folder: Path | None, options: Options
    ) -> None:
        self._folder, self._digests = folder, Digests(folder / "digests")
        self._source, self._options = source, options
        self._is_inline = data_folder is not None  # where ours would be looked for too
        beside = source.parent if isinstance(source, Path) else Path()
        self._data_folder = Path(os.path.realpath(data_folder or beside))
        self.data_files: list[Path] = []
        self._key = self._work_out_key()

    def _work_out_key(self) -> str:
        source = self._source
        model = (
            self._digests.of(source)
            if isinstance(source, Path)
            else hashlib.sha256(source).hexdigest()
        )
        paths = (
            Path(os.path.normpath(self._data_folder / name)) for name in self._data_names(model)
        )
        # Loading refuses a model with any other.
        self.data_files = [p for p in paths if p.is_relative_to(self._data_folder) and p.is_file()]
        data = [(p.relative_to(self._data_folder), self._digests.of(p)) for p in self.data_files]
        options = self._options
        settings = sorted(options.skip), options.precision, options.dequantizes_exactly
        return digest_of(model, data, settings, self._is_inline, self._versions())

    def _data_names(self, model: str) -> list[str]:
        def search() -> str:
            if isinstance(self._source, Path):
                return json.dumps(sorted(references.in_any_format(self._source)))
            return json.dumps(sorted(references.in_stream(io.BytesIO(self._source))))

        return list(json.loads(self._digests.remembered(("data files", model), search)))

    def _versions(self) -> object:
        """Two builds can have one version number. What is fused depends on the runtime too."""
        package = Path(__file__).parent.parent
        sources = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(package.rglob("*.py")))))
        library = self._digests.of(Path(library_path()))
        return importlib.metadata.version("glufuse"), sources.hexdigest(), library, ort.__version__

    def find(self) -> Entry | None:
        """None if there is none, or it is damaged."""
        place = self._folder / self._key
        if (text := read_sealed(place / _MANIFEST, self._key)) is None:
            return None
        manifest = json.loads(text)
        with contextlib.suppress(OSError):
            if all(self._digests.of(place / name) == d for name, d in manifest["files"].items()):
                report = report_from_dict(manifest["report"])
                path = place / MODEL if manifest["files"] else None
                return Entry(report, manifest["constant_names"], manifest["needs_library"], path)
        return None

    def keep(self, loaded: files.Loaded, entry: Entry) -> Entry | None:
        """Returns it as it is kept, or None if the model changed while it was being read."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with copying.staging(self._folder) as staging:
            (staged := staging / "new").mkdir()
            self._write(staged, loaded, entry)
            is_keyed = loaded.data_files <= set(map(folders.entry, self.data_files))
            if not is_keyed or self._work_out_key() != self._key:
                return None
            # Another process may have been faster, and be loading its entry.
            with locks.locked(self._folder, exclusive=True):
                if self.find() is None:
                    with contextlib.suppress(FileNotFoundError):
                        (self._folder / self._key).rename(staging / "damaged")
                    staged.rename(self._folder / self._key)
        return self.find()

    def _write(self, place: Path, loaded: files.Loaded, entry: Entry) -> None:
        if entry.report.sites:
            # ONNX Runtime maps a data file, which is faster than parsing the weights.
            files.save(loaded.model, place / MODEL, external=not self._is_inline, source=loaded)
        manifest = {
            "files": {path.name: self._digests.of(path) for path in place.iterdir()},
            "report": entry.report.to_dict(),
            "constant_names": entry.constant_names,
            "needs_library": entry.needs_library,
        }
        write_sealed(place / _MANIFEST, json.dumps(manifest), self._key)
        mark_as_cache(place)  # not the whole folder, which may hold the caller's files too
