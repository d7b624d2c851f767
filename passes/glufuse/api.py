"""The operations on files."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Unpack

import onnx_ir as ir

from glufuse import files, ops
from glufuse.fuse import fuse
from glufuse.graphs import count_nodes
from glufuse.options import Keywords, Options
from glufuse.refusals import Code
from glufuse.report import Progress, Report, silent
from glufuse.rewrite import cpu_guard
from glufuse.rewrite.restore import restore_model
from glufuse.runtime import layout

StrPath = str | os.PathLike[str]
LayOut = Callable[[ir.Model], ir.Model | None]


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
        this_cpu: Also fuse among convolutions. The result runs only on this class of CPU.
        progress: Called with the current step's name, how much is done, and the total.
        keywords: everywhere, skip, target, workspace_budget, dims, weights and precision; see
            `Keywords`.

    Raises:
        GlufuseError: For a bad file or option. No model is lost.
    """
    options = Options(**keywords)
    if destination is not None:
        files.require_writable(Path(destination))
    with tempfile.TemporaryDirectory(prefix="glufuse-") as scratch:
        progress("Loading", 0, 0)
        loaded = files.load(Path(source))
        lay_out = partial(layout.lay_out, folder=Path(scratch)) if this_cpu else None
        model, report = fuse_for_cpu(loaded.model, options, lay_out, progress)
        if model is not loaded.model:
            cpu_guard.add_guard(model, layout.block_size())
        report.nodes_after = count_nodes(model)
        report.cpu_class = model.metadata_props.get(cpu_guard.METADATA_KEY)
        if destination is not None:
            report.warnings += files.save_like(loaded, model, Path(destination), progress)
    return report


def fuse_for_cpu(
    model: ir.Model, options: Options, lay_out: LayOut | None, progress: Progress = silent
) -> tuple[ir.Model, Report]:
    """Given ONNX Runtime's layout pass, also fuse after it, where that is needed.

    The result is a new model only if it has been laid out for this CPU.
    """
    was_fused = any(node.domain == ops.DOMAIN for node in model.graph.all_nodes())
    report = fuse(model, options, progress, respect_layout=bool(lay_out) or not options.everywhere)
    if was_fused and options.precision:
        report.warnings.append("nodes that were already fused keep their precision; restore first")
    if lay_out and any(near.code == Code.BLOCKED_LAYOUT for near in report.left_alone):
        progress("Laying out", 0, 0)
        model = lay_out(model) or model
        second = fuse(model, options, progress, respect_layout=False)
        report = dataclasses.replace(
            report,
            nodes_after=second.nodes_after,
            sites=report.sites + second.sites,
            left_alone=second.left_alone,
            checks=report.checks + second.checks,
            worst_error=max(report.worst_error, second.worst_error),
            rounding_error=max(
                filter(None, [report.rounding_error, second.rounding_error]), default=None
            ),
            precision=report.precision or second.precision,
            warnings=list(dict.fromkeys(report.warnings + second.warnings)),
        )
    return model, report


def restore(source: StrPath, destination: StrPath, *, progress: Progress = silent) -> int:
    """Write a model of standard ops with plain weights. Returns how many nodes were expanded."""
    files.require_writable(Path(destination))
    progress("Loading", 0, 0)
    loaded = files.load(Path(source))
    count = restore_model(loaded.model, progress)
    files.save_like(loaded, loaded.model, Path(destination), progress)
    return count
