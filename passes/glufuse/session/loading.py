"""Initializes a session with the optimized form of its model, from the cache if there is one."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import onnxruntime as ort

from glufuse import files
from glufuse.errors import GlufuseError, OptionError
from glufuse.families import FAMILIES
from glufuse.fuse import fuse_loaded, require_decoder
from glufuse.fusion import records
from glufuse.fusion.float16 import library_hazard
from glufuse.fusion.options import Options
from glufuse.graph import ops
from glufuse.graph.editing import constant_names
from glufuse.library import StockSession, library_path
from glufuse.report import REGISTER, Report
from glufuse.session.cache import MODEL, Cache, Entry
from glufuse.session.caller_options import CallerOptions
from glufuse.session.held import HeldModel, temporary_folder

ONLY_ONNX_ON_CPU = "glufuse optimizes only ONNX models that run on the CPU"
_ORT_FORMAT_MARK = b"ORTM"
_REGISTERED = "glufuse.registered"  # the library sets this entry in the options

Source = str | bytes | os.PathLike[str]


class Arguments(NamedTuple):
    """The arguments of `onnxruntime.InferenceSession`."""

    source: Source
    options: Any
    providers: Sequence[Any] | None
    provider_options: Sequence[dict[Any, Any]] | None
    keywords: Mapping[str, Any]

    def initialize(self, session: Any, source: Source | None = None) -> None:
        """Runs ONNX Runtime's own constructor, on another model if one is given."""
        rest = self.options, self.providers, self.provider_options
        StockSession.__init__(session, source or self.source, *rest, **self.keywords)


def load(
    session: Any, arguments: Arguments, options: Options, cache_dir: Path | None
) -> str | None:
    """Initializes a session of any subclass of ONNX Runtime's, and gives it a `report`.

    Returns the obstacle, if one kept the model from being optimized.
    """
    arguments = arguments._replace(options=arguments.options or ort.SessionOptions())
    source, caller = arguments.source, CallerOptions(arguments.options)
    _keep_report(session, None)
    session._glufuse_model = None
    entry, obstacle = None, None
    with caller.lock, contextlib.ExitStack() as until_loaded:
        options = options.for_session(caller.effects(arguments.keywords.get("disabled_optimizers")))
        if caller.runs_on_cpu(arguments.providers, arguments.provider_options):
            try:
                entry = _Optimizer(options).optimize(source, caller, cache_dir, until_loaded)
            except OptionError:
                raise
            except (GlufuseError, OSError) as error:
                obstacle = str(error)
        else:
            caller.require_none_replaced(_absorbed_constants(source, caller))
        # The caller's code relies on the shape of the logits.
        if entry is None and options.logits:
            raise OptionError(f"cannot keep only the last logits: {obstacle or ONLY_ONNX_ON_CPU}")
        if entry and entry.model:
            _initialize_from(session, arguments, entry.model)
        else:
            arguments.initialize(session)
    if entry:
        _keep_report(session, entry.report)
        session._glufuse_model = entry.model
    return obstacle


def report_of(session: Any) -> Report | None:
    return getattr(session, "_glufuse_report", None)


def _keep_report(session: Any, report: Report | None) -> None:
    """A program's own subclass may use the name `report` for something else."""
    is_free = not hasattr(type(session), "report")
    if is_free and getattr(session, "report", None) is report_of(session):
        session.report = report
    session._glufuse_report = report


def _initialize_from(session: Any, arguments: Arguments, model: HeldModel) -> None:
    try:
        arguments.initialize(session, str(model.path))
    except Exception:
        if model.path.exists():
            raise
        with model.copy() as path:  # another process has just dropped it from the cache
            arguments.initialize(session, str(path))
    # Optimum reads these to find the model's folder, and to save the model.
    if isinstance(arguments.source, bytes):
        session._model_path, session._model_bytes = None, arguments.source
    else:
        session._model_path = os.fspath(arguments.source)


def set_providers(session: Any, providers: Any = None, provider_options: Any = None) -> None:
    """Changes the providers, as in ONNX Runtime.

    That reads the model's files again. Ours may have been deleted, so it gets a temporary copy.
    """
    with contextlib.ExitStack() as stack:
        if model := getattr(session, "_glufuse_model", None):
            stack.callback(setattr, session, "_model_path", session._model_path)
            session._model_path = str(stack.enter_context(model.copy()))
        StockSession.set_providers(session, providers, provider_options)


class _Optimizer:
    def __init__(self, options: Options) -> None:
        self._fusing = options

    def optimize(
        self,
        source: Source,
        caller: CallerOptions,
        cache_dir: Path | None,
        until_loaded: contextlib.ExitStack,
    ) -> Entry | None:
        """Returns None for a source that only ONNX Runtime can read."""
        readable = _readable(source, caller)
        if readable is None:
            _register(caller)
            return None
        cache = self._cache(readable, caller, cache_dir) if cache_dir else None
        if cache and (entry := cache.find()):
            caller.require_none_replaced(entry.absorbed_names)
            if entry.was_fused:
                _register(caller)
            with _following(entry.conflict):
                caller.require_model_as_read(entry.constant_names, cache.data_files)
        else:
            loaded = _load(readable, caller)
            conflict = FAMILIES.find_conflict(loaded.model, self._fusing.effects)
            with _following(conflict):
                entry = self._fuse(loaded, caller, conflict)
                entry = _keep(loaded, entry, cache)
                if entry.report.has_changed and not entry.model:
                    path = until_loaded.enter_context(temporary_folder()) / MODEL
                    # Our data file would be looked for where the options say that the model's is.
                    external = bool(loaded.data_files) and caller.data_folder is None
                    files.save(loaded.model, path, external=external)
                    entry = dataclasses.replace(entry, model=HeldModel(path))
        if entry.needs_library:
            _register(caller)
        return entry

    def _cache(self, source: Path | bytes, caller: CallerOptions, folder: Path) -> Cache | None:
        if not caller.writes_model:
            with contextlib.suppress(OSError):  # loading will say what is wrong with the model
                return Cache(folder, source, caller.data_folder, self._fusing)
        return None

    def _fuse(self, loaded: files.Loaded, caller: CallerOptions, conflict: str | None) -> Entry:
        model = loaded.model
        names, absorbed = constant_names(model), records.absorbed_constants(model)
        caller.require_none_replaced(absorbed)
        _require_library_harmless(model, caller)
        if was_fused := ops.DOMAIN in model.opset_imports:
            _register(caller)
        caller.require_model_as_read(names, loaded.data_files)
        require_decoder(model, self._fusing)
        report = fuse_loaded(model, self._fusing)
        entry = Entry(
            report, names, was_fused, absorbed, conflict, ops.DOMAIN in model.opset_imports
        )
        if entry.report.has_changed and caller.data_folder and not files.fits_inline(model):
            raise GlufuseError("its weights come from the options' folder, and exceed 2 GB")
        if report.next_step == REGISTER:
            report.next_step = "run the session, which has the library"
        return entry


def _keep(loaded: files.Loaded, entry: Entry, cache: Cache | None) -> Entry:
    try:
        return (cache.keep(loaded, entry) if cache else None) or entry
    except (GlufuseError, OSError) as error:
        warnings.warn(f"glufuse cannot write to its cache: {error}", stacklevel=5)
        return entry


@contextlib.contextmanager
def _following(conflict: str | None) -> Iterator[None]:
    """Turns a failure into an OptionError, if the fused nodes ignore the option `conflict`.

    Such a model must not run as it is.
    """
    try:
        yield
    except (GlufuseError, OSError) as error:
        if conflict is None or isinstance(error, OptionError):
            raise
        raise OptionError(f"the model cannot follow the option {conflict}: {error}") from error


def _register(caller: CallerOptions) -> None:
    """Registers the library.

    It stays in the caller's options, so call this only if it is needed.
    """
    caller.options.register_custom_ops_library(library_path())


def _require_library_harmless(model: ir.Model, caller: CallerOptions) -> None:
    saves = "with the library, ONNX Runtime saves fused nodes without their functions"
    harm = saves if caller.writes_model else library_hazard(model, FAMILIES.shape_rules)
    if harm is None:
        return
    fused = {node.op_identifier() for node in model.graph.all_nodes() if node.domain == ops.DOMAIN}
    if not fused <= model.functions.keys():  # the model cannot run without the library
        _register(caller)
    if caller.entry(_REGISTERED):
        harm += "; and these options hold the library"
    raise GlufuseError(harm)


def _readable(source: Source, caller: CallerOptions) -> Path | bytes | None:
    """Returns the source as a path or as bytes, or None if we must leave it to ONNX Runtime.

    That is so for the .ort format, and for an argument of a wrong type, which ONNX Runtime reports.
    """
    if caller.entry("session.load_model_format") == "ORT":
        return None
    if isinstance(source, bytes):
        return source if source[4:8] != _ORT_FORMAT_MARK else None
    if not isinstance(source, str | os.PathLike) or Path(source).suffix.lower() == ".ort":
        return None
    return Path(source)


def _absorbed_constants(source: Source, caller: CallerOptions) -> list[str]:
    with contextlib.suppress(GlufuseError):  # ONNX Runtime will say what is wrong with the model
        if readable := _readable(source, caller):
            return records.absorbed_constants(_read(readable, caller).model)
    return []


def _read(source: Path | bytes, caller: CallerOptions) -> files.Loaded:
    if isinstance(source, bytes):
        return files.load_bytes(source, caller.data_folder)
    return files.load(source, caller.data_folder)


def _load(source: Path | bytes, caller: CallerOptions) -> files.Loaded:
    try:
        return _read(source, caller)
    except GlufuseError:
        _register(caller)  # a model that we cannot read may still hold fused nodes
        raise
