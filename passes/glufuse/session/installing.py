"""Makes every session of ONNX Runtime optimize its model, in this process and in its children.

The methods of ONNX Runtime's own class are replaced. So it does not matter under which name a
program holds that class, or whether it imported or subclassed it first.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs

from glufuse.errors import OptionError, first_line, plain
from glufuse.fuse import CANNOT_UNPAD
from glufuse.fusion.options import Options
from glufuse.library import ORT_SESSION
from glufuse.options import parse_options
from glufuse.session import loading
from glufuse.session.inference_session import InferenceSession

# It holds the keywords of `install` as JSON. startup/sitecustomize.py reads it too.
_VARIABLE = "GLUFUSE_INSTALL"
_STARTUP = str(Path(__file__).with_name("startup"))
DEFAULT_CACHE = platformdirs.user_cache_path("glufuse", appauthor=False)
# A method that the class inherits is None here, and comes back when ours is deleted.
_STOCK_METHODS = {name: vars(ORT_SESSION).get(name) for name in ("__init__", "set_providers")}


def install(
    *,
    precision: str | None = None,
    accuracy_level: int | None = None,
    logits: str | None = None,
    unpad: bool = False,
    cache_dir: str | os.PathLike[str] | None = DEFAULT_CACHE,
) -> None:
    """Makes each later `onnxruntime.InferenceSession` optimize its model, also in child processes.

    The keywords are those of `glufuse.InferenceSession`, but there is a cache unless `cache_dir` is
    None or empty. A model that cannot be optimized runs as it is, with one warning. Calling this
    again replaces the keywords.
    """
    keywords: dict[str, Any] = {"precision": precision, "accuracy_level": accuracy_level}
    keywords |= {"logits": logits, "unpad": bool(unpad)}
    options = parse_options(**keywords)
    folder = Path(cache_dir).expanduser().absolute() if cache_dir else None

    def initialize(
        self: Any,
        path_or_bytes: loading.Source,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if type(self) is ORT_SESSION:
            self.__class__ = InferenceSession
        if folder == DEFAULT_CACHE:
            # Other users must not read the copies of this user's models.
            with contextlib.suppress(OSError):
                DEFAULT_CACHE.mkdir(0o700, parents=True, exist_ok=True)
                DEFAULT_CACHE.chmod(0o700)
        given = loading.Arguments(path_or_bytes, sess_options, providers, provider_options, kwargs)
        if warning := _load_somehow(self, given, options, folder):
            try:
                warnings.warn(plain(warning), stacklevel=2)
            except UserWarning:  # the program turns warnings into errors, and did not ask for ours
                print(plain(warning), file=sys.stderr)

    ORT_SESSION.__init__, ORT_SESSION.set_providers = initialize, loading.set_providers
    os.environ[_VARIABLE] = json.dumps({**keywords, "cache_dir": folder and str(folder)})
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *_other_paths()])


def uninstall() -> None:
    """Undoes `install`. Sessions that exist already stay optimized."""
    for name, method in _STOCK_METHODS.items():
        if method is not None:
            setattr(ORT_SESSION, name, method)
        elif name in vars(ORT_SESSION):
            delattr(ORT_SESSION, name)
    if os.environ.pop(_VARIABLE, None) is None:
        return
    if paths := _other_paths():
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    else:
        os.environ.pop("PYTHONPATH", None)


def install_if_inherited() -> None:
    """Repeats the `install` of the process that started this one, if there was one."""
    if keywords := os.environ.get(_VARIABLE):
        install(**json.loads(keywords))


def _other_paths() -> list[str]:
    paths = os.environ.get("PYTHONPATH")
    return [path for path in paths.split(os.pathsep) if path != _STARTUP] if paths else []


def _load_somehow(
    session: Any, arguments: loading.Arguments, options: Options, folder: Path | None
) -> str | None:
    """Initializes a session whenever ONNX Runtime could. Returns a warning, if one is due."""
    source, refusal = arguments.source, None
    name = f"'{source}'" if isinstance(source, str | os.PathLike) else "a model in memory"
    # Only some of a program's models can keep their last logits.
    for attempt in [options, replace(options, logits=None)] if options.logits else [options]:
        try:
            obstacle = loading.load(session, arguments, attempt, folder)
        except OptionError as error:
            obstacle = str(error)
            refusal = refusal or obstacle
            continue
        except Exception as error:  # No fault of ours may stop a program that did not ask for us.
            obstacle = first_line(error)
            break
        report = loading.report_of(session)
        if report and (report.has_changed or report.is_worthwhile):
            refusal = refusal or (report.why_padded and f"{CANNOT_UNPAD}: {report.why_padded}")
            return refusal and f"glufuse optimized {name} without one of its options: {refusal}"
        obstacle = obstacle or (report and report.why_nothing) or loading.ONLY_ONNX_ON_CPU
        return f"glufuse left {name} as it is: {obstacle}"
    arguments.initialize(session)
    return f"glufuse left {name} as it is: {obstacle}"
