"""The operations on files."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import onnx_ir as ir

from glufuse import files
from glufuse.fuse import fuse
from glufuse.graphs import count_nodes
from glufuse.match.profit import BLOCKED_LAYOUT_REASON
from glufuse.options import Options, make_options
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
    everywhere: bool = False,
    skip: Iterable[str] = (),
    target: str = "cpu",
    workspace_budget: int | None = None,
    dims: Mapping[str, int] | None = None,
    this_cpu: bool = False,
    weights: str | None = None,
    progress: Progress = silent,
) -> Report:
    """Fuse the model at `source`, check the result, and save it atomically.

    Args:
        source: An ONNX file.
        destination: The file to write, which may be `source`. None only reports.
        everywhere: Fuse each legal site, also where that is not expected to pay.
        skip: Kinds to leave alone, such as "MLP".
        target: "cpu", "ascend910b", "ascend310p" or "ascend950".
        workspace_budget: The most scratch for one worker, in bytes.
        dims: Upper bounds of symbolic dimensions, for planning. The model's shapes stay dynamic.
        this_cpu: Also fuse among convolutions. The result runs only on this class of CPU.
        weights: "bfloat16" or "float16", to round the MLP weights that no 16-bit type holds.
        progress: Called with the current step's name, how much is done, and the total.

    Raises:
        GlufuseError: For a bad file or option. No model is lost.
    """
    options = make_options(
        everywhere=everywhere,
        skip=skip,
        target=target,
        workspace_budget=workspace_budget,
        dims=dims,
        weights=weights,
    )
    if destination is not None:
        files.require_writable(Path(destination))
    with _without_cycle_collection(), tempfile.TemporaryDirectory(prefix="glufuse-") as scratch:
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
    report = fuse(model, options, progress, respect_layout=bool(lay_out) or not options.everywhere)
    if lay_out and any(near.reason == BLOCKED_LAYOUT_REASON for near in report.left_alone):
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
            warnings=list(dict.fromkeys(report.warnings + second.warnings)),
        )
    return model, report


def restore(source: StrPath, destination: StrPath, *, progress: Progress = silent) -> int:
    """Write a model of standard ops with plain weights. Returns how many nodes were expanded."""
    files.require_writable(Path(destination))
    with _without_cycle_collection():
        progress("Loading", 0, 0)
        loaded = files.load(Path(source))
        count = restore_model(loaded.model, progress)
        files.save_like(loaded, loaded.model, Path(destination), progress)
    return count


@contextlib.contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Each collection walks the whole graph, which makes the time grow faster than the model."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
