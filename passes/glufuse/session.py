"""An ONNX Runtime session that optimizes its model as it loads."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from glufuse import files, ops
from glufuse.api import fuse_loaded
from glufuse.errors import GlufuseError
from glufuse.options import Options
from glufuse.report import REGISTER, Report
from glufuse.rewrite.float16 import library_hazard
from glufuse.runtime.cache import MODEL, Cache, Entry
from glufuse.runtime.caller_options import CallerOptions, constant_names
from glufuse.runtime.library import library_path

_ORT_FORMAT_MARK = b"ORTM"
_REGISTERED = "glufuse.registered"  # by the library, in the options

Source = str | bytes | os.PathLike[str]


class InferenceSession(ort.InferenceSession):  # type: ignore[misc]
    """`onnxruntime.InferenceSession`, with glufuse's rewrite and library.

    Where the options could make fusing unsafe, it warns and runs the model as it is. If a provider
    other than the CPU's is there and chosen, the library is not registered either, so that the
    fused nodes of an optimized model run on that provider, through their functions.

    `precision` is as in `optimize`. With a `cache_dir`, the fused model is kept there for later
    sessions and other processes.

    Attributes:
        report: What was fused, or None if the model runs as it is without having been searched.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        precision: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        self.report: Report | None = None
        caller, obstacle = CallerOptions(sess_options or ort.SessionOptions()), None
        with caller.lock:
            self._fusing = Options(skip=caller.changed_kinds, precision=precision)
            self._fusing.dequantizes_exactly = not caller.fuses_dequantizers(
                kwargs.get("disabled_optimizers")
            )
            if caller.runs_on_cpu(providers, provider_options):
                folder = Path(cache_dir).expanduser().absolute() if cache_dir else None
                try:
                    if fused := self._optimize(path_or_bytes, caller, folder):
                        path_or_bytes = str(fused)
                except (GlufuseError, OSError) as error:
                    obstacle = str(error)
            super().__init__(path_or_bytes, caller.options, providers, provider_options, **kwargs)
        if obstacle:
            warnings.warn(f"glufuse left the model as it is: {obstacle}", stacklevel=2)

    def _optimize(
        self, source: Source, caller: CallerOptions, cache_dir: Path | None
    ) -> Path | None:
        """Gives the fused model, if there is one."""
        readable = _readable(source, caller)
        if readable is None:
            _register(caller)
            return None
        cache = self._cache(readable, caller, cache_dir) if cache_dir else None
        if cache and (entry := cache.find()):
            caller.require_model_as_read(entry.constant_names, cache.data_files)
        else:
            entry = self._fuse(_load(readable, caller), caller, cache)
        if entry.needs_library:
            _register(caller)
        self.report = entry.report
        return entry.path

    def _cache(self, source: Path | bytes, caller: CallerOptions, folder: Path) -> Cache | None:
        if not caller.writes_model:
            with contextlib.suppress(OSError):  # loading will say what is wrong with the model
                return Cache(folder, source, caller.data_folder, self._fusing)
        return None

    def _fuse(self, loaded: files.Loaded, caller: CallerOptions, cache: Cache | None) -> Entry:
        model, names = loaded.model, constant_names(loaded.model)
        _require_library_harmless(model, caller)
        if ops.DOMAIN in model.opset_imports:
            _register(caller)
        caller.require_model_as_read(names, loaded.data_files)
        report = fuse_loaded(model, self._fusing)
        if report.sites and caller.data_folder and not files.fits_inline(model):
            raise GlufuseError("its weights come from the options' folder, and exceed 2 GB")
        if report.next_step == REGISTER:
            report.next_step = "run the session, which has the library"
        entry = Entry(report, names, ops.DOMAIN in model.opset_imports, None)
        try:
            kept = cache.keep(loaded, entry) if cache else None
        except (GlufuseError, OSError) as error:
            kept = None
            warnings.warn(f"glufuse cannot write to its cache: {error}", stacklevel=4)
        if kept or not report.sites:
            return kept or entry
        # Our data file would be looked for where the options say that the model's is.
        external = bool(loaded.data_files) and caller.data_folder is None
        return dataclasses.replace(entry, path=self._save_for_now(model, external))

    def _save_for_now(self, model: ir.Model, external: bool) -> Path:
        """ONNX Runtime reads the files again when its providers change."""
        folder = Path(tempfile.mkdtemp(prefix="glufuse-"))
        remove = weakref.finalize(self, _remove, folder, os.getpid())
        try:
            files.save(model, folder / MODEL, external=external)
        except BaseException:
            remove()
            raise
        return folder / MODEL


def _register(caller: CallerOptions) -> None:
    """Only where it is needed, since it stays in the caller's options."""
    caller.options.register_custom_ops_library(library_path())


def _require_library_harmless(model: ir.Model, caller: CallerOptions) -> None:
    saves = "with the library, ONNX Runtime saves fused nodes without their functions"
    harm = saves if caller.writes_model else library_hazard(model)
    if harm is None:
        return
    fused = {node.op_identifier() for node in model.graph.all_nodes() if node.domain == ops.DOMAIN}
    if not fused <= model.functions.keys():  # it cannot run without
        _register(caller)
    if caller.entry(_REGISTERED):
        harm += "; and these options hold the library"
    raise GlufuseError(harm)


def _readable(source: Source, caller: CallerOptions) -> Path | bytes | None:
    """None for ONNX Runtime's own format, and for what only it can say what is wrong with."""
    if caller.entry("session.load_model_format") == "ORT":
        return None
    if isinstance(source, bytes):
        return source if source[4:8] != _ORT_FORMAT_MARK else None
    if not isinstance(source, str | os.PathLike) or Path(source).suffix.lower() == ".ort":
        return None
    return Path(source)


def _load(source: Path | bytes, caller: CallerOptions) -> files.Loaded:
    try:
        if isinstance(source, bytes):
            return files.load_bytes(source, caller.data_folder)
        return files.load(source, caller.data_folder)
    except GlufuseError:
        _register(caller)  # a model that we cannot read may still hold fused nodes
        raise


def _remove(folder: Path, owner: int) -> None:
    """A forked child has a copy of the session, but the folder is its parent's."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
