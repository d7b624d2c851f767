"""The pass: match, plan, check, rewrite."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from glufuse import ops
from glufuse.errors import reading_a_model
from glufuse.graphs import count_nodes, inline
from glufuse.match import functions
from glufuse.match.facts import Facts
from glufuse.match.finder import find_sites
from glufuse.match.shapes import dimension_names
from glufuse.options import Options, make_options
from glufuse.report import FusedSite, LeftAlone, Progress, Report, silent
from glufuse.rewrite.apply import apply
from glufuse.rewrite.nodes import Replacement, prepare
from glufuse.runtime.check import check
from glufuse.runtime.library import load_warnings


@reading_a_model()
def fuse(
    model: ir.Model, options: Options, progress: Progress = silent, *, respect_layout: bool
) -> Report:
    """Rewrite `model` in place. Packed weights are lazy: they read the originals when used."""
    count = count_nodes(model)
    report = Report(options.target.name, count, count)
    opset = model.opset_imports.get("", 0)
    if opset < ops.OLDEST_OPSET:
        report.warnings.append(f"nothing is fused below opset {ops.OLDEST_OPSET}; this is {opset}")
        return report
    unknown = sorted(options.dims.keys() - dimension_names(model))
    report.warnings += [f"the model has no dimension named '{name}'" for name in unknown]

    progress("Matching", 0, 0)
    survey = None
    if functions.local_functions(model):
        report.warnings += functions.warnings(model)
        needed, survey = functions.survey(model, options, respect_layout=respect_layout)
        inline(model, needed)
    facts = Facts(model)
    matches = find_sites(facts, options, respect_layout=respect_layout)
    report.left_alone = [
        LeftAlone(refusal.kind, refusal.output.name or "", refusal.reason)
        for refusal in (survey or matches).refusals
    ]

    replacements: list[Replacement] = []
    for replacement in prepare(facts, matches.sites, options):
        replacements.append(replacement)
        progress("Planning", len(replacements), len(matches.sites))
    verdict = check(facts, replacements, progress)
    report.checks, report.worst_error = verdict.checks, verdict.worst_error
    report.rounding_error = verdict.rounding_error
    report.sites = [_describe(replacement) for replacement in reversed(replacements)]
    report.warnings += load_warnings(model) if replacements else []

    apply(model, facts, replacements)
    report.nodes_after = count_nodes(model)
    return report


def _describe(replacement: Replacement) -> FusedSite:
    site, plan = replacement.site, replacement.plan
    return FusedSite(
        site.kind,
        replacement.op,
        site.output.name or "",
        ops.type_name(site.dtype),
        plan.tile,
        plan.workspace_bytes,
        plan.workspace_min,
        plan.workspace_max,
        plan.attributes.get("shared_workspace_bytes", 0),
        replacement.packed.description if replacement.packed else None,
        plan.note,
    )


@dataclass
class FuseResult(ir.passes.PassResult):
    report: Report


class FusePass(ir.passes.InPlacePass):
    """The rewrite of `glufuse.optimize`, check included, as an onnx_ir pass.

    The keywords are those of `optimize`. The result has the report as `.report`.
    """

    def __init__(
        self,
        *,
        everywhere: bool = False,
        skip: Iterable[str] = (),
        target: str = "cpu",
        workspace_budget: int | None = None,
        dims: Mapping[str, int] | None = None,
        weights: str | None = None,
    ) -> None:
        super().__init__()
        self._options = make_options(
            everywhere=everywhere,
            skip=skip,
            target=target,
            workspace_budget=workspace_budget,
            dims=dims,
            weights=weights,
        )

    def call(self, model: ir.Model) -> FuseResult:
        existing = set(model.graph.initializers)
        report = fuse(model, self._options, respect_layout=not self._options.everywhere)
        # The caller may overwrite the file that lazy weights would read.
        for name, value in model.graph.initializers.items():
            if name not in existing and value.const_value is not None:
                value.const_value = ir.tensor(value.const_value.numpy(), name=name)
        return FuseResult(model, bool(report.sites), report)
