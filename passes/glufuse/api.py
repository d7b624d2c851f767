"""The operations on files."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Unpack

import onnx_ir as ir

from glufuse import files, ops
from glufuse.fuse import fuse
from glufuse.options import Keywords, Options
from glufuse.report import Progress, Report, silent
from glufuse.rewrite.restore import restore_model

StrPath = str | os.PathLike[str]
# The metadata of a model that version 1 tied to one class of CPU.
_CPU_CLASS = "glufuse.cpu_class"


def optimize(
    source: StrPath,
    destination: StrPath | None,
    *,
    this_cpu: bool = False,
    progress: Progress = silent,
    **keywords: Unpack[Keywords],
) -> Report:
    """Fuse the model at `source`, check the result, and save it atomically.

    Args:
        source: An ONNX file.
        destination: The file to write, which may be `source`. None only reports.
        this_cpu: Has no effect: convolutions are fused by default, for any CPU.
        progress: Called with the current step's name, how much is done, and the total.
        keywords: everywhere, skip, target, workspace_budget, dims, weights and precision; see
            `Keywords`.

    Raises:
        GlufuseError: For a bad file or option. No model is lost.
    """
    options = Options(**keywords)
    if destination is not None:
        files.require_writable(Path(destination))
    progress("Loading", 0, 0)
    loaded = files.load(Path(source))
    report = fuse_loaded(loaded.model, options, progress)
    report.cpu_class = loaded.model.metadata_props.get(_CPU_CLASS)
    if destination is not None:
        report.warnings += files.save_like(loaded, loaded.model, Path(destination), progress)
    return report


def fuse_loaded(model: ir.Model, options: Options, progress: Progress = silent) -> Report:
    was_fused = any(node.domain == ops.DOMAIN for node in model.graph.all_nodes())
    report = fuse(model, options, progress)
    if was_fused and options.precision:
        report.warnings.append("nodes that were already fused keep their precision; restore first")
    return report


def restore(source: StrPath, destination: StrPath, *, progress: Progress = silent) -> int:
    """Write a model of standard ops with plain weights. Returns how many nodes were expanded."""
    files.require_writable(Path(destination))
    progress("Loading", 0, 0)
    loaded = files.load(Path(source))
    count = restore_model(loaded.model, progress)
    files.save_like(loaded, loaded.model, Path(destination), progress)
    return count
