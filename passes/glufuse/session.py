"""An ONNX Runtime session that optimizes its model as it loads."""

from __future__ import annotations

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
from glufuse.report import Report
from glufuse.rewrite.float16 import library_hazard
from glufuse.runtime.caller_options import CallerOptions
from glufuse.runtime.library import library_path

_ORT_FORMAT_MARK = b"ORTM"
_REGISTERED = "glufuse.registered"  # by the library, in the options

Source = str | bytes | os.PathLike[str]


class InferenceSession(ort.InferenceSession):  # type: ignore[misc]
    """`onnxruntime.InferenceSession`, with glufuse's rewrite and library.

    Where the options could make fusing unsafe, it warns and runs the model as it is. If a provider
    other than the CPU's is there and chosen, the library is not registered either, so that the
    fused nodes of an optimized model run on that provider, through their functions.

    `precision` is as in `optimize`.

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
                try:
                    path_or_bytes = self._optimize(path_or_bytes, caller) or path_or_bytes
                except (GlufuseError, OSError) as error:
                    obstacle = str(error)
            super().__init__(path_or_bytes, caller.options, providers, provider_options, **kwargs)
        if obstacle:
            warnings.warn(f"glufuse left the model as it is: {obstacle}", stacklevel=2)

    def _optimize(self, source: Source, caller: CallerOptions) -> str | None:
        try:
            loaded = _load(source, caller)
        except GlufuseError:
            _register(caller)  # a model that we cannot read may still hold fused nodes
            raise
        if loaded is None:
            _register(caller)
            return None
        _require_library_harmless(loaded.model, caller)
        if ops.DOMAIN in loaded.model.opset_imports:
            _register(caller)
        # ONNX Runtime reads the files again when its providers change.
        folder = Path(tempfile.mkdtemp(prefix="glufuse-"))
        remove = weakref.finalize(self, _remove, folder, os.getpid())
        path = None
        try:
            path = self._fuse(loaded, folder, caller)
        finally:
            if path is None:
                remove()
        return path

    def _fuse(self, loaded: files.Loaded, folder: Path, caller: CallerOptions) -> str | None:
        caller.require_model_as_read(loaded, folder)
        report, path = fuse_loaded(loaded.model, self._fusing), folder / "model.onnx"
        if report.sites:
            # Our data file would be looked for where the options say that the model's is.
            external = bool(loaded.data_files) and caller.data_folder is None
            if caller.data_folder and not files.fits_inline(loaded.model):
                raise GlufuseError("its weights come from the options' folder, and exceed 2 GB")
            files.save(loaded.model, path, external=external)
            _register(caller)
        self.report = report
        return str(path) if report.sites else None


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


def _load(source: Source, caller: CallerOptions) -> files.Loaded | None:
    """None for ONNX Runtime's own format, and for what only it can say what is wrong with."""
    if caller.entry("session.load_model_format") == "ORT":
        return None
    if isinstance(source, bytes):
        is_onnx = source[4:8] != _ORT_FORMAT_MARK
        return files.load_bytes(source, caller.data_folder) if is_onnx else None
    if not isinstance(source, str | os.PathLike) or Path(source).suffix.lower() == ".ort":
        return None
    return files.load(Path(source), caller.data_folder)


def _remove(folder: Path, owner: int) -> None:
    """A forked child has a copy of the session, but the folder is its parent's."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
