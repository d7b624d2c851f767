"""The operations on files and folders."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Unpack

from glufuse import files
from glufuse.errors import OptionError
from glufuse.families import FAMILIES
from glufuse.folders import advice, genai
from glufuse.folders.work import FolderWork, naming
from glufuse.fuse import (
    NO_DECODER,
    fuse_loaded,
    is_cuttable_decoder,
    require_decoder,
    require_unpadded,
)
from glufuse.fusion import records
from glufuse.fusion.options import SELECTION, Options
from glufuse.fusion.restoring import restore_model
from glufuse.graph.editing import holds_fused_nodes
from glufuse.options import Keywords, parse_options
from glufuse.progress import Progress, silent
from glufuse.report import KEEP_THE_ORIGINAL, REGISTER, Report, total_of

StrPath = str | os.PathLike[str]

_LASTING = {
    records.LAST_LOGITS: "the logits stay cut: the model returns only those of the last real token",
    records.ROUNDED_ACTIVATIONS: "the products with quantized weights stay at accuracy level 4",
    records.UNPADDED: "the padded positions of the outputs stay zeros",
}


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
        keywords: everywhere, skip, target, workspace_budget, dims, weights, precision,
            accuracy_level, logits and unpad; see `Keywords`.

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
    require_decoder(loaded.model, options)
    options = _for_genai(options, Path(source), target)
    report = fuse_loaded(loaded.model, options, progress)
    require_unpadded(report)
    if genai.config_naming(Path(source)):
        report.suggestions += advice.for_genai_decoder(loaded.model)
    if report.next_step == REGISTER:
        report.next_step = advice.for_file(Path(source), target)
    elif target and _gains_nothing(report) and target.resolve() == Path(source).resolve():
        report.next_step = advice.RESTORE
    if target:
        report.warnings += files.save_like(loaded, target, progress)
    return report


def _gains_nothing(report: Report) -> bool:
    return bool(report.sites) and report.next_step == KEEP_THE_ORIGINAL


def _for_genai(options: Options, *paths: Path | None) -> Options:
    """Adds the session settings of the first genai configuration that names one of these paths."""
    for path in filter(None, paths):
        if config := genai.config_naming(path):
            return options.for_session(config.effects(path), config.shared_initializers())
    return options


def _optimize_folder(work: FolderWork, options: Options) -> Report:
    if options.logits:
        decoders = []
        for model in work.tree.models:
            with naming(model):
                decoders.append(is_cuttable_decoder(work.load(model).model))
        if not any(decoders):
            raise OptionError(NO_DECODER)
    if options.unpad:
        _require_one_unpadded(work, options)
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
    if work.is_in_place and _gains_nothing(total):
        total.next_step = advice.RESTORE
    return total


def _require_one_unpadded(work: FolderWork, options: Options) -> None:
    """Tries the folder's models before anything is written, until one can skip padding."""
    reports = {}
    for model in work.tree.models:
        with naming(model):
            reports[model] = fuse_loaded(work.load(model).model, options, work.progress_of(model))
        if reports[model].unpad:
            return
    largest = max(reports, key=lambda model: reports[model].multiply_adds)
    with naming(largest):
        require_unpadded(reports[largest])


def _optimize_member(work: FolderWork, model: Path, options: Options) -> Report:
    loaded, config = work.load(model), work.config_of(model)
    if config and config.obstacle:
        kinds = FAMILIES.kinds if options.logits else (*FAMILIES.kinds, SELECTION)
        report = fuse_loaded(loaded.model, options.skipping(kinds))
        kept = "Its nodes stay unfused" if report.has_changed else "It is left as it is"
        report.why_nothing = f"{kept}: {config.obstacle}"
        report.warnings += work.save(model, loaded, has_changed=report.has_changed)
        return report
    options = _for_genai(
        options, work.tree.root / model, work.destination and work.destination / model
    )
    report = fuse_loaded(loaded.model, options, work.progress_of(model))
    if config:
        report.suggestions += advice.for_genai_decoder(loaded.model)
    adds_library = holds_fused_nodes(loaded.model) and (bool(report.sites) or work.is_writing)
    if config and adds_library:
        work.add_library(config)  # first, so that genai never runs the model without it
    if report.next_step == REGISTER:
        if config is None:
            report.next_step = advice.for_folder(work.tree.root)
        elif adds_library:
            report.next_step = advice.GENAI_IS_READY
        else:
            report.next_step = advice.for_file(work.tree.root / model, None)
    report.warnings += work.save(model, loaded, has_changed=report.has_changed)
    return report


def restore(
    source: StrPath, destination: StrPath, *, force: bool = False, progress: Progress = silent
) -> int:
    """Write a model of standard ops with plain weights. Returns how many sites were expanded.

    In a folder each model is restored, and a folder for onnxruntime-genai also loses the library.
    `force` is as in `optimize`. It warns of each change to the results that stays, as that of
    `logits="last"` does.
    """
    count, lasting = restore_files(Path(source), Path(destination), force, progress)
    for change in lasting:
        warnings.warn(change, stacklevel=2)
    return count


def restore_files(
    source: Path, destination: Path, force: bool, progress: Progress
) -> tuple[int, list[str]]:
    """Does the work of `restore`. Returns its count, and a sentence for each lasting change."""
    if source.is_dir():
        count, changes = _restore_folder(
            FolderWork(source, destination, progress, None, force=force)
        )
    else:
        files.require_writable(destination)
        progress("Loading", 0, 0)
        loaded = files.load(source)
        count = restore_model(loaded.model, FAMILIES, progress)
        changes = records.changes(loaded.model)
        files.save_like(loaded, destination, progress)
    return count, [words for change, words in _LASTING.items() if change in changes]


def _restore_folder(work: FolderWork) -> tuple[int, set[str]]:
    total, changes = 0, set[str]()
    with work.started():
        for model in work.tree.models:
            with naming(model):
                loaded = work.load(model)
                has_record = bool(records.origin(loaded.model).content)
                count = restore_model(loaded.model, FAMILIES, work.progress_of(model))
                work.save(model, loaded, has_changed=count > 0 or has_record)
                total += count
                changes |= records.changes(loaded.model)
        work.remove_libraries()
    return total, changes
