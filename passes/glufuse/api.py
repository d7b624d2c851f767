"""The operations on files and folders."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Unpack

from glufuse import files
from glufuse.families import FAMILIES
from glufuse.folders import advice, genai
from glufuse.folders.work import FolderWork, naming
from glufuse.fuse import fuse_loaded
from glufuse.fusion.options import Options
from glufuse.fusion.restoring import restore_model
from glufuse.graph.editing import holds_fused_nodes
from glufuse.options import Keywords, parse_options
from glufuse.progress import Progress, silent
from glufuse.report import KEEP_THE_ORIGINAL, Report, total_of

StrPath = str | os.PathLike[str]


def optimize(
    source: StrPath,
    destination: StrPath | None,
    *,
    force: bool = False,
    progress: Progress = silent,
    **keywords: Unpack[Keywords],
) -> Report:
    """Fuse the model at `source`, check the result, and save it atomically.

    Args:
        source: An ONNX file, or a folder. All the models in a folder are fused and its other
            files carried over. One for onnxruntime-genai also gets the library.
        destination: The file or folder to write, which may be `source`. None only reports.
        force: Write into a folder although that replaces other models or files in it.
        progress: Called with the current step's name, how much is done, and the total.
        keywords: everywhere, skip, target, workspace_budget, dims, weights and precision; see
            `Keywords`.

    Raises:
        GlufuseError: For a bad file or option. No model is lost.
    """
    options, target = parse_options(**keywords), None if destination is None else Path(destination)
    if Path(source).is_dir():
        work = FolderWork(Path(source), target, progress, options, force=force)
        return _optimize_folder(work, options)
    if target:
        files.require_writable(target)
    progress("Loading", 0, 0)
    loaded = files.load(Path(source))
    options = _for_genai(options, Path(source), target)
    report = fuse_loaded(loaded.model, options, progress)
    if report.is_worthwhile:
        report.next_step = advice.for_file(Path(source), target)
    elif target and report.sites and target.resolve() == Path(source).resolve():
        report.next_step = advice.RESTORE
    if target:
        report.warnings += files.save_like(loaded, target, progress)
    return report


def _for_genai(options: Options, *paths: Path | None) -> Options:
    """Adds the session settings of the first genai configuration that names one of these paths."""
    for path in filter(None, paths):
        if config := genai.config_naming(path):
            return options.for_session(config.effects(path), config.shared_initializers())
    return options


def _optimize_folder(work: FolderWork, options: Options) -> Report:
    reports = {}
    with work.started():
        for model in work.tree.models:
            with naming(model):
                reports[model.as_posix()] = _optimize_member(work, model, options)
    total = total_of(reports)
    total.warnings += work.warnings
    # The next step for a folder is that of a model that genai's configuration names, if any.
    for model in filter(work.config_of, work.tree.models):
        if (step := reports[model.as_posix()].next_step) != KEEP_THE_ORIGINAL:
            total.next_step = step
    if work.is_in_place and total.sites and not total.is_worthwhile:
        total.next_step = advice.RESTORE
    return total


def _optimize_member(work: FolderWork, model: Path, options: Options) -> Report:
    loaded, config = work.load(model), work.config_of(model)
    if config and config.obstacle:
        report = fuse_loaded(loaded.model, options.skipping(FAMILIES.kinds))
        report.why_nothing = f"It is left as it is: {config.obstacle}"
        report.warnings += work.save(model, loaded, has_changed=False)
        return report
    options = _for_genai(
        options, work.tree.root / model, work.destination and work.destination / model
    )
    is_redone = bool(FAMILIES.find_conflict(loaded.model, options.effects))
    report = fuse_loaded(loaded.model, options, work.progress_of(model))
    has_changed = bool(report.sites) or is_redone
    adds_library = holds_fused_nodes(loaded.model) and (bool(report.sites) or work.is_writing)
    if config and adds_library:
        work.add_library(config)  # first, so that genai never runs the model without it
    if report.is_worthwhile:
        if config is None:
            report.next_step = advice.for_folder(work.tree.root)
        elif adds_library:
            report.next_step = advice.GENAI_IS_READY
        else:
            report.next_step = advice.for_file(work.tree.root / model, None)
    report.warnings += work.save(model, loaded, has_changed=has_changed)
    return report


def restore(
    source: StrPath, destination: StrPath, *, force: bool = False, progress: Progress = silent
) -> int:
    """Write a model of standard ops with plain weights. Returns how many nodes were expanded.

    In a folder each model is restored, and a folder for onnxruntime-genai also loses the library.
    `force` is as in `optimize`.
    """
    if Path(source).is_dir():
        work = FolderWork(Path(source), Path(destination), progress, None, force=force)
        return _restore_folder(work)
    files.require_writable(Path(destination))
    progress("Loading", 0, 0)
    loaded = files.load(Path(source))
    count = restore_model(loaded.model, FAMILIES, progress)
    files.save_like(loaded, Path(destination), progress)
    return count


def _restore_folder(work: FolderWork) -> int:
    total = 0
    with work.started():
        for model in work.tree.models:
            with naming(model):
                loaded = work.load(model)
                count = restore_model(loaded.model, FAMILIES, work.progress_of(model))
                work.save(model, loaded, has_changed=count > 0)
                total += count
        work.remove_libraries()
    return total
