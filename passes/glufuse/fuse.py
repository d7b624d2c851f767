"""The pass: match, plan, check, rewrite."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Unpack

import onnx_ir as ir

from glufuse import ops, versions
from glufuse.check import Checker
from glufuse.errors import reading_a_model
from glufuse.facts import Facts
from glufuse.families.site import Site
from glufuse.formats.store import Store
from glufuse.graphs import count_nodes
from glufuse.inlining import inline
from glufuse.match import functions
from glufuse.match.finder import Matches, find_sites
from glufuse.match.obstacles import Place
from glufuse.options import Keywords, Options
from glufuse.refusals import Code
from glufuse.report import FusedSite, LeftAlone, Progress, Report, silent
from glufuse.rewrite.apply import apply
from glufuse.rewrite.float16 import library_hazard
from glufuse.rewrite.nodes import Replacement, prepare
from glufuse.runtime.library import load_warnings
from glufuse.shapes.inference import dimension_names
from glufuse.spelling import Spelling

# Two or three are usual. The limit keeps the time linear on a graph that would take more.
_MOST_TURNS = 8


@reading_a_model()
def fuse(
    model: ir.Model, options: Options, progress: Progress = silent, *, respect_layout: bool
) -> Report:
    """Rewrite `model` in place. Packed weights are lazy: they read the originals when used."""
    versions.complete_imports(model)
    count = count_nodes(model)
    report = Report(options.target.name, count, count)
    opset = model.opset_imports.get("", 0)
    if opset < ops.OLDEST_OPSET:
        report.warnings.append(f"nothing is fused below opset {ops.OLDEST_OPSET}; this is {opset}")
        return report
    unknown = sorted(options.dims.keys() - dimension_names(model))
    report.warnings += [f"the model has no dimension named '{name}'" for name in unknown]
    report.warnings += functions.warnings(model)

    # One fusion can clear the way for another, and an MLP that fails leaves its parts.
    # Going on until nothing is found also means that a second run changes nothing.
    failed: set[Place] = set()
    spelling = Spelling(model)
    with spelling.putting_back(), versions.weights_as_constants(model):
        for turn in range(_MOST_TURNS):
            progress("Matching", 0, 0)
            store = Store(opset, options.weights)
            facts, matches = _match(model, options, store, spelling, respect_layout, failed)
            if turn == 0:
                report.left_alone = [
                    LeftAlone(
                        refusal.kind, refusal.output.name or "", refusal.reason, refusal.code.value
                    )
                    for refusal in matches.refusals
                ]
            if not matches.sites:
                break
            replacements = _plan(facts, matches.sites, options, store, progress)
            apply(model, facts, _check(model, facts, replacements, report, failed, progress))

    fused = {(site.kind, site.output) for site in report.sites}
    report.left_alone = [
        near for near in report.left_alone if (near.kind, near.output) not in fused
    ]
    if report.sites:
        report.warnings += filter(None, [*load_warnings(model), library_hazard(model)])
    report.nodes_after = count_nodes(model)
    return report


def _match(
    model: ir.Model,
    options: Options,
    store: Store,
    spelling: Spelling,
    respect_layout: bool,
    failed: set[Place],
) -> tuple[Facts, Matches]:
    survey = None
    if functions.local_functions(model):
        needed, survey = functions.survey(model, options, respect_layout=respect_layout)
        inline(model, needed)
    spelling.spell_out()
    facts = Facts(model)
    matches = find_sites(facts, options, store, respect_layout=respect_layout, failed=failed)
    return facts, Matches(matches.sites, (survey or matches).refusals)


def _plan(
    facts: Facts, sites: list[Site], options: Options, store: Store, progress: Progress
) -> list[Replacement]:
    replacements: list[Replacement] = []
    for site in sites:
        replacements.append(prepare(facts, site, options, store))
        progress("Planning", len(replacements), len(sites))
    return replacements


def _check(
    model: ir.Model,
    facts: Facts,
    replacements: list[Replacement],
    report: Report,
    failed: set[Place],
    progress: Progress,
) -> list[Replacement]:
    """Returns those that pass. The others join `failed`."""
    checker, passed = Checker(model, facts), []
    for done, replacement in enumerate(reversed(replacements)):
        progress("Checking", done, len(replacements))
        site, verdict = replacement.site, checker.judge(replacement)
        name = site.output.name or ""
        if verdict.fault:
            failed.update((site.kind, output) for output in site.outputs)
            report.left_alone.append(
                LeftAlone(site.kind, name, "it did not pass the check", Code.CHECK.value)
            )
            report.warnings.append(f"the {site.kind} at '{name}' is left alone: {verdict.fault}")
            continue
        passed.append(replacement)
        report.sites.append(_describe(replacement))
        report.worst_error = max(report.worst_error, verdict.error)
        if verdict.rounding_error is not None:
            report.rounding_error = max(report.rounding_error or 0.0, verdict.rounding_error)
    report.checks += checker.count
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
        report = fuse(model, self._options, respect_layout=not self._options.everywhere)
        # The caller may overwrite the file that lazy weights would read.
        for name, value in model.graph.initializers.items():
            if name not in existing and value.const_value is not None:
                value.const_value = ir.tensor(value.const_value.numpy(), name=name)
        # A function is inlined for the sake of a site, even if that then fails its check.
        return FuseResult(
            model, bool(report.sites) or len(model.functions) != function_count, report
        )
