"""What a caller's SessionOptions would do to a model.

They do not tell which weights, files or providers were added to them, and cannot be copied. So we
ask ONNX Runtime, by loading tiny models with them.
"""

from __future__ import annotations

import contextlib
import tempfile
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from glufuse import library, session_options
from glufuse.errors import GlufuseError, OptionError

# Azure's provider only adds ops of its own, and is listed by the CPU build.
_CPU_PROVIDERS = {"CPUExecutionProvider", "AzureExecutionProvider"}
_WRITE_A_MODEL = ("ep.context_enable", "session.compile_only")
_STAND_IN = np.zeros((7, 0), np.uint8)

_locks: weakref.WeakKeyDictionary[Any, threading.Lock] = weakref.WeakKeyDictionary()


class CallerOptions:
    def __init__(self, options: Any) -> None:
        self.options = options
        # We change some of their settings for a moment, and threads may share them.
        self.lock = _locks.setdefault(options, threading.Lock())

    def entry(self, key: str) -> str | None:
        try:
            return str(self.options.get_session_config_entry(key))
        except RuntimeError:  # it is not set
            return None

    @property
    def data_folder(self) -> Path | None:
        folder = self.entry(session_options.DATA_FOLDER)
        return Path(folder) if folder else None

    @property
    def writes_model(self) -> bool:
        return bool(self.options.optimized_model_filepath) or "1" in map(self.entry, _WRITE_A_MODEL)

    def effects(self, disabled_optimizers: Collection[str] | None) -> session_options.Effects:
        def read(name: str) -> str | None:
            if name == session_options.OPTIMIZATION_LEVEL:
                return str(self.options.graph_optimization_level.name)
            if name == session_options.DISABLED_OPTIMIZERS:
                return ",".join([*(disabled_optimizers or ()), self.entry(name) or ""])
            return self.entry(name)

        return session_options.effects_of(read)

    @contextlib.contextmanager
    def quietly(self, **settings: Any) -> Iterator[Any]:
        """Yields the options with these settings, and with no log, profile or compiled model.

        The caller's own settings are put back afterwards.
        """
        settings |= {"enable_profiling": False, "log_severity_level": library.FATAL_ONLY}
        before = {name: getattr(self.options, name) for name in settings}
        # A probe must not be compiled to the file that is meant for the model.
        writing = [key for key in _WRITE_A_MODEL if self.entry(key) == "1"]
        try:
            for key in writing:
                self.options.add_session_config_entry(key, "0")
            for name, value in settings.items():
                setattr(self.options, name, value)
            yield self.options
        finally:
            for name, value in before.items():
                setattr(self.options, name, value)
            for key in writing:
                self.options.add_session_config_entry(key, "1")

    def runs_on_cpu(self, providers: Any, provider_options: Sequence[Any] | None) -> bool:
        """Whether the session would use only CPU providers.

        In doubt it opens a tiny model, since a named provider may be missing and a policy may pick
        one that is not named.
        """
        available = set(ort.get_available_providers())
        named = {
            entry[0] if isinstance(entry, tuple) else str(entry) for entry in providers or available
        }
        if named & available <= _CPU_PROVIDERS and not library.has_providers(self.options):
            return True
        model = _model([], {"y": onnx.numpy_helper.from_array(_STAND_IN, "y")}, ["y"])
        with self.quietly(optimized_model_filepath="") as options:
            try:
                session = library.StockSession(
                    model, options, providers, provider_options, enable_fallback=0
                )
            # The real session will fail too, or fall back as the caller chose.
            except Exception:
                return False
        return set(session.get_providers()) <= _CPU_PROVIDERS

    def require_model_as_read(self, names: Sequence[str], data_files: Collection[Path]) -> None:
        """Raise unless ONNX Runtime would take these constants from the model, as we have."""
        if replaced := self._find_replaced(names, data_files):
            raise GlufuseError(f"the options replace the weight '{replaced}'")

    def require_none_replaced(self, absorbed: Sequence[str]) -> None:
        """Raises if the options replace a constant that a fused node has absorbed.

        ONNX Runtime would ignore a replacement for a constant that the model no longer has.
        """
        try:
            replaced = self._find_replaced(absorbed, ())
        except GlufuseError as error:
            raise OptionError(
                "add_external_initializers cannot be used with an optimized model, whose fused "
                "nodes hold weights of their own; open the original model instead"
            ) from error
        if replaced:
            raise OptionError(
                f"add_initializer cannot replace '{replaced}', which this optimized model holds "
                "in a fused node; open the original model instead"
            )

    def _find_replaced(self, names: Sequence[str], data_files: Collection[Path]) -> str | None:
        stored = {name: onnx.numpy_helper.from_array(_STAND_IN, name) for name in names}
        nodes, outputs = [], list(names)
        if data_files:
            # The probe reads a data file that is not the model's. So it fails to load if the
            # options supply the data files from memory.
            longest = max(names, key=len, default="")
            first, unread, shape = (f"{longest}.{part}" for part in ("first", "unread", "shape"))
            location = Path("probe.onnx")
            if self.data_folder:
                # Not every version of ONNX Runtime looks in the options' data folder. The only
                # other name that the folder surely has is ".", which will do for a tensor that is
                # never read.
                location = min(data_files).relative_to(self.data_folder.resolve())
                stored[unread] = _external(unread, ".")
                nodes, outputs = [helper.make_node("Shape", [unread], [shape])], [*outputs, shape]
            stored[first], outputs = _external(first, str(location)), [*outputs, first]
        if not outputs:
            return None
        level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        with (
            tempfile.TemporaryDirectory() as folder,
            self.quietly(graph_optimization_level=level, optimized_model_filepath="") as options,
        ):
            (path := Path(folder, "probe.onnx")).write_bytes(_model(nodes, stored, outputs))
            try:
                results = library.open_as_given(path, options).run(None, {})
            except Exception as error:  # ONNX Runtime's errors share no base class
                raise GlufuseError("the options may supply weights from elsewhere") from error
        for name, result in zip(names, results, strict=False):
            if result.shape != _STAND_IN.shape:
                return name
        return None


def _external(name: str, location: str) -> onnx.TensorProto:
    tensor = onnx.TensorProto(name=name, dims=[1], data_type=onnx.TensorProto.UINT8)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="length", value="1")
    return tensor


def _model(
    nodes: list[onnx.NodeProto], stored: Mapping[str, onnx.TensorProto], outputs: list[str]
) -> bytes:
    untyped = list(map(helper.make_empty_tensor_value_info, outputs))
    graph = helper.make_graph(nodes, "probe", [], untyped, list(stored.values()))
    opsets = [helper.make_opsetid("", 13)]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=library.SAFE_IR_VERSION
    ).SerializeToString()
