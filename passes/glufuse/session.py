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

import onnxruntime as ort

from glufuse import files
from glufuse.api import fuse_for_cpu
from glufuse.errors import GlufuseError
from glufuse.options import make_options
from glufuse.report import Report
from glufuse.runtime.library import library_path

# Azure's provider only adds ops of its own, and is listed by the CPU build.
_CPU_PROVIDERS = {"CPUExecutionProvider", "AzureExecutionProvider"}
_ORT_FORMAT_MARK = b"ORTM"


class InferenceSession(ort.InferenceSession):  # type: ignore[misc]
    """`onnxruntime.InferenceSession`, with glufuse's rewrite and library.

    With any provider but the CPU's, the model is left as it is and the library is not registered,
    so that the fused nodes of an optimized model run on that provider, through their functions.

    Attributes:
        report: What was fused, or None if the model was not looked at.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self.report: Report | None = None
        options = sess_options or ort.SessionOptions()
        names = {entry if isinstance(entry, str) else entry[0] for entry in providers or ()}
        if names <= _CPU_PROVIDERS and not getattr(options, "has_providers", bool)():
            options.register_custom_ops_library(library_path())
            try:
                path_or_bytes = self._optimize(path_or_bytes, options) or path_or_bytes
            except GlufuseError as error:
                warnings.warn(f"glufuse left the model as it is: {error}", stacklevel=2)
        super().__init__(path_or_bytes, options, providers, provider_options, **kwargs)

    def _optimize(self, source: str | bytes | os.PathLike[str], options: Any) -> str | None:
        if isinstance(source, bytes):
            if source[4:8] == _ORT_FORMAT_MARK:
                return None
            loaded = files.load_bytes(source, _data_folder(options))
        elif Path(source).suffix == ".ort":
            return None
        else:
            loaded = files.load(Path(source))
        # ONNX Runtime reads the files again when its providers change.
        folder = Path(tempfile.mkdtemp(prefix="glufuse-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        lays_out = options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        model, report = fuse_for_cpu(loaded.model, make_options(), folder if lays_out else None)
        if report.sites:
            # Data files would be looked for in the folder that the options name.
            files.save(model, folder / "model.onnx", external=_data_folder(options) is None)
        self.report = report
        return str(folder / "model.onnx") if report.sites else None


def _data_folder(options: Any) -> Path | None:
    key = "session.model_external_initializers_file_folder_path"
    try:
        return Path(options.get_session_config_entry(key))
    except RuntimeError:  # the entry is not set
        return None
