"""An ONNX Runtime session that optimizes its model as it loads."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from glufuse.errors import OptionError
from glufuse.fuse import CANNOT_UNPAD
from glufuse.library import StockSession
from glufuse.options import parse_options
from glufuse.report import Report
from glufuse.session import loading


class InferenceSession(StockSession):
    """`onnxruntime.InferenceSession`, with glufuse's rewrite and library.

    Where the options could make fusing unsafe, it warns and runs the model as it is. If a provider
    other than the CPU's is there and chosen, the library is not registered either, so that the
    fused nodes of an optimized model run on that provider, through their functions.

    `precision`, `accuracy_level`, `logits` and `unpad` are as in `optimize`. With a `cache_dir`,
    the fused model is kept there for later sessions and other processes.

    Attributes:
        report: What was fused, or None if the model runs as it is without having been searched.

    Raises:
        GlufuseError: If the model is optimized already, and would ignore one of the options, or if
            it cannot follow `logits` or `unpad`.
    """

    report: Report | None

    def __init__(
        self,
        path_or_bytes: loading.Source,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        precision: str | None = None,
        accuracy_level: int | None = None,
        logits: str | None = None,
        unpad: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        options = parse_options(
            precision=precision, accuracy_level=accuracy_level, logits=logits, unpad=unpad
        )
        arguments = loading.Arguments(
            path_or_bytes, sess_options, providers, provider_options, kwargs
        )
        folder = Path(cache_dir).expanduser().absolute() if cache_dir else None
        obstacle = loading.load(self, arguments, options, folder)
        # The caller's code may rely on the zeros.
        report = loading.report_of(self)
        if unpad and not (report and report.unpad):
            why = obstacle or (report and report.why_padded) or loading.ONLY_ONNX_ON_CPU
            raise OptionError(f"{CANNOT_UNPAD}: {why}")
        if obstacle:
            warnings.warn(f"glufuse left the model as it is: {obstacle}", stacklevel=2)

    set_providers = loading.set_providers
