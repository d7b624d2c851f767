"""The pass: match, plan, check, rewrite."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Unpack

import onnx_ir as ir

from glufuse import coverage, ops, versions
from glufuse.check import Checker, Verdict
from glufuse.errors import reading_a_model
from glufuse.facts import Facts
from glufuse.families.site import Site
from glufuse.formats.store import Store
from glufuse.graphs import count_nodes, holds_fused_nodes
from glufuse.inlining import inline
from glufuse.match import functions
from glufuse.match.finder import Lessons, Matches, find_sites
from glufuse.options import Keywords, Options
from glufuse.refusals import Code
from glufuse.report import REGISTER, FusedSite, LeftAlone, Progress, Report, silent
from glufuse.rewrite.apply import apply
from glufuse.rewrite.float16 import library_hazard
from glufuse.rewrite.nodes import Replacement, prepare
from glufuse.rewrite.traces import Traces
from glufuse.runtime.library import load_warnings
from glufuse.shapes.inference import dimension_names
from glufuse.spelling import Spelling

# Two or three are usual. The limit keeps the time linear on a graph that would take more.
_MOST_TURNS = 8
# As a share of a site's largest result. A tenth of this is usual.
_MOST_INT16_ERROR = 2e-3

_Verdicts = list[tuple[Replacement, Verdict]]


@reading_a_model()
def fuse(model: ir.Model, options: Options, progress: Progress = silent) -> Report:
    """Rewrite `model` in place. Packed weights are lazy: they read the originals when used."""
    versions.complete_imports(model)
    count = count_nodes(model)
    report = Report(options.target.name, count, count)
    report.weight_bytes_before = report.weight_bytes_after = coverage.weight_bytes(model)
    opset = model.opset_imports.get("", 0)
    if opset < ops.OLDEST_OPSET:
        report.warnings.append(f"nothing is fused below opset {ops.OLDEST_OPSET}; this is {opset}")
        report.why_nothing = f"Its opset is {opset}; convert it to {ops.OLDEST_OPSET} or newer"
        return report
    if not options.everywhere and not holds_fused_nodes(model) and (harm := library_hazard(model)):
        report.why_nothing = f"It is left as it is: {harm}"
        return report
    unknown = sorted(options.dims.keys() - dimension_names(model))
    report.warnings += [f"the model has no dimension named '{name}'" for name in unknown]
    report.warnings += functions.warnings(model)

    # One fusion can clear the way for another, and an MLP that fails leaves its parts.
    # Going on until nothing is found also means that a second run changes nothing.
    lessons, has_changed = Lessons(), False
    spelling, traces = Spelling(model), Traces(model)
    with (
        spelling.putting_back(),
        versions.weights_as_constants(model),
        _overridable(model, options.overridden),
    ):
        for _ in range(_MOST_TURNS):
            progress("Matching", 0, 0)
            store = Store(opset, options.weights)
            facts, matches = _match(model, options, store, spelling, lessons)
            if not has_changed:
                report.left_alone = [
                    LeftAlone(
                        refusal.kind, refusal.output.name or "", refusal.reason, refusal.code.value
                    )
                    for refusal in matches.refusals
                ]
            if not matches.sites:
                break
            replacements = _plan(facts, matches.sites, options, store, progress)
            checker = Checker(model, facts)
            verdicts = _check(checker, replacements, progress)
            # Other sites may share those weights, so all are matched anew before any is applied.
            if imprecise := _imprecise_weights(verdicts):
                lessons.imprecise |= imprecise
                continue
            report.checks += checker.count
            passed = _passed(verdicts, report, lessons)
            traces.note(facts, [replacement.site for replacement in passed])
            apply(model, facts, passed)
            has_changed = True
        else:
            facts = Facts(model)
        work = coverage.measure_work(facts)
    if report.sites:
        traces.finish()

    fused = {(site.kind, site.output) for site in report.sites}
    report.left_alone = [
        near for near in report.left_alone if (near.kind, near.output) not in fused
    ]
    if report.sites:
        report.warnings += filter(None, [*load_warnings(model), library_hazard(model)])
    _sum_up(report, model, options, work)
    return report


@contextlib.contextmanager
def _overridable(model: ir.Model, names: Collection[str]) -> Iterator[None]:
    """For a while these weights are inputs too, which no site takes for constants."""
    weights = [value for name, value in model.graph.initializers.items() if name in names]
    added = [value for value in weights if not value.is_graph_input()]
    model.graph.inputs.extend(added)
    try:
        yield
    finally:
        for value in added:
            model.graph.inputs.remove(value)


def _sum_up(report: Report, model: ir.Model, options: Options, work: coverage.Work) -> None:
    report.nodes_after = count_nodes(model)
    report.weight_bytes_after = coverage.weight_bytes(model)
    report.multiply_adds = work.total
    report.coverage = work.fused / work.total if work.total else 0.0
    if is_fused := holds_fused_nodes(model):
        report.next_step = REGISTER
    if report.sites:
        return
    if is_fused:
        report.why_nothing = "The model is optimized already"
    elif report.left_alone:
        code = Counter(near.code for near in report.left_alone).most_common(1)[0][0]
        near = next(near for near in report.left_alone if near.code == code)
        report.why_nothing = f"Each candidate is left alone, such as a {near.kind}: {near.reason}"
    elif options.skip:
        report.why_nothing = "It has no site but of the kinds that were skipped"
    else:
        report.why_nothing = (
            "It has no float or weight-quantized projection, no attention, and no Swish or GLU"
        )


def _match(
    model: ir.Model,
    options: Options,
    store: Store,
    spelling: Spelling,
    lessons: Lessons,
) -> tuple[Facts, Matches]:
    survey = None
    if functions.local_functions(model):
        needed, survey = functions.survey(model, options)
        inline(model, needed)
    spelling.spell_out()
    facts = Facts(model)
    matches = find_sites(facts, options, store, lessons=lessons)
    return facts, Matches(matches.sites, (survey or matches).refusals)


def _plan(
    facts: Facts, sites: list[Site], options: Options, store: Store, progress: Progress
) -> list[Replacement]:
    replacements: list[Replacement] = []
    for site in sites:
        replacements.append(prepare(facts, site, options, store))
        progress("Planning", len(replacements), len(sites))
    return replacements


def _check(checker: Checker, replacements: list[Replacement], progress: Progress) -> _Verdicts:
    verdicts: _Verdicts = []
    for replacement in reversed(replacements):
        progress("Checking", len(verdicts), len(replacements))
        verdicts.append((replacement, checker.judge(replacement)))
    return verdicts


def _imprecise_weights(verdicts: _Verdicts) -> dict[ir.Value, str]:
    found: dict[ir.Value, str] = {}
    for replacement, verdict in verdicts:
        if replacement.site.is_approximate and verdict.error > _MOST_INT16_ERROR:
            reason = f"16-bit integers would move its results by {verdict.error:.0e} of the largest"
            found |= {matrix.stored[0].source: reason for matrix in replacement.site.matrices}
    return found


def _passed(verdicts: _Verdicts, report: Report, lessons: Lessons) -> list[Replacement]:
    """Also enters each verdict in the report."""
    passed = []
    # Regions of images pay only as a whole, so the next turn takes those that had no fault.
    waiting = {r.site.kind for r, verdict in verdicts if verdict.fault and r.site.OUTPUT_AXES}
    for replacement, verdict in verdicts:
        site = replacement.site
        name = site.output.name or ""
        if verdict.fault:
            lessons.failed.update((site.kind, output) for output in site.outputs)
            report.left_alone.append(
                LeftAlone(site.kind, name, "it did not pass the check", Code.CHECK.value)
            )
            report.warnings.append(f"the {site.kind} at '{name}' is left alone: {verdict.fault}")
            continue
        if site.kind in waiting:
            continue
        passed.append(replacement)
        report.sites.append(_describe(replacement))
        report.worst_error = max(report.worst_error, verdict.error)
        if verdict.rounding_error is not None:
            report.rounding_error = max(report.rounding_error or 0.0, verdict.rounding_error)
        if site.is_approximate:
            report.precision = ops.INT16_PRECISION
    return passed[::-1]


def _describe(replacement: Replacement) -> FusedSite:
    site, form, plan = replacement.site, replacement.form, replacement.plan
    return FusedSite(
        site.kind,
        form.op,
        site.output.name or "",
        ops.type_name(site.dtype),
        plan.tile,
        plan.workspace_bytes,
        plan.workspace_min,
        plan.workspace_max,
        plan.attributes.get("shared_workspace_bytes", 0),
        form.description,
        "; ".join(filter(None, [plan.note, form.note])) or None,
    )


@dataclass
class FuseResult(ir.passes.PassResult):
    report: Report


class FusePass(ir.passes.InPlacePass):
    """The rewrite of `glufuse.optimize`, check included, as an onnx_ir pass.

    The keywords are those of `optimize`. The result has the report as `.report`.
    """

    def __init__(self, **keywords: Unpack[Keywords]) -> None:
        super().__init__()
        self._options = Options(**keywords)

    def call(self, model: ir.Model) -> FuseResult:
        existing, function_count = set(model.graph.initializers), len(model.functions)
        report = fuse(model, self._options)
        # The caller may overwrite the file that lazy weights would read.
        for name, value in model.graph.initializers.items():
            if name not in existing and value.const_value is not None:
                value.const_value = ir.tensor(value.const_value.numpy(), name=name)
        # A function is inlined for the sake of a site, even if that then fails its check.
        return FuseResult(
            model, bool(report.sites) or len(model.functions) != function_count, report
        )
