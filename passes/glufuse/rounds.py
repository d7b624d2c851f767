"""The rounds of the pass. Each matches, plans, checks and rewrites."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from glufuse.check import Verdict
from glufuse.check.checker import Checker
from glufuse.families import FAMILIES
from glufuse.fusion import functions
from glufuse.fusion.applying import apply
from glufuse.fusion.decomposing import Decomposer
from glufuse.fusion.finding import Matches, find_sites
from glufuse.fusion.left_alone import LeftAloneList
from glufuse.fusion.naming import OpNames
from glufuse.fusion.options import Options
from glufuse.fusion.replacement import Replacement
from glufuse.fusion.search import CheckFailures, Search
from glufuse.fusion.site import Site
from glufuse.fusion.traces import Traces
from glufuse.graph import ops
from glufuse.graph.facts import Facts
from glufuse.graph.inlining import inline
from glufuse.graph.refusals import Code, Refused
from glufuse.progress import Progress
from glufuse.report import Report
from glufuse.report.entries import FusedSite
from glufuse.weights.store import Store

# Two or three rounds are usual. The limit keeps the time linear on a graph that would take more.
_MAX_ROUNDS = 8
# The error of 16-bit integers that a site may have, as a share of its largest result. A tenth of
# this is usual.
_MAX_INT16_ERROR = 2e-3

_Verdicts = list[tuple[Replacement, Verdict]]


class Rounds:
    """Repeats the pass until it finds no more sites.

    One fusion can clear the way for another, and the parts of a site that fails may still be fused.
    Going on until nothing is found also means that a second run changes nothing.
    """

    def __init__(
        self, model: ir.Model, options: Options, report: Report, progress: Progress
    ) -> None:
        self._model, self._options, self._report, self._progress = model, options, report, progress
        self._failures, self._traces = CheckFailures(), Traces(model)
        self._original = set(model.graph.all_nodes())
        self.decomposer = Decomposer(model, FAMILIES, options)
        self.left_alone = LeftAloneList()

    def run(self) -> Matches:
        """Runs the rounds. Returns the final model's matches, with its functions inlined."""
        has_checked = False
        for number in itertools.count():
            self._progress("Matching", 0, 0)
            store = Store(self._model.opset_imports[""], self._options.weights)
            self._matches, inlined = self._match(store)
            if has_checked:
                self.left_alone.add_later(inlined.refusals)
            if not self._matches.sites or number == _MAX_ROUNDS:
                break
            verdicts = self._check(self._plan(store))
            if verdicts is None:
                continue
            if not has_checked:  # later rounds see fused nodes where the user has plain ones
                self.left_alone.add(inlined.refusals)
            has_checked = True
            self._apply(self._passed(verdicts))
        if not has_checked:
            self.left_alone.add(inlined.refusals)
        return inlined

    def finish(self) -> None:
        """Records the absorbed constants, fuses the leftovers, and calls each `after_pass`.

        Call it once the compound ops are put back.
        """
        if not self._report.sites:
            return
        self._traces.finish()
        facts, families = self._matches.facts, FAMILIES.with_kinds(self._report.counts)
        sites = [s for family in families for s in family.match_leftovers(facts, self._original)]
        if sites:
            self._fuse_leftovers(facts.renewed(), sites)
        for family in families:
            family.after_pass(facts, self._original)

    def _fuse_leftovers(self, facts: Facts, sites: list[Site]) -> None:
        store = Store(self._model.opset_imports[""], self._options.weights)
        checker, passed = Checker(facts, FAMILIES), []
        for site in reversed(sites):
            replacement = Replacement.of(facts, site, self._options, store)
            if fault := checker.judge(replacement).fault:
                warning = f"a node that the {site.kind} sites need stays a standard op"
                self._report.warnings.append(f"{warning}: {fault}")
            else:
                passed.append(replacement)
        apply(self._model, facts, passed)

    def _match(self, store: Store) -> tuple[Matches, Matches]:
        """Returns the model's matches, and those of a copy with all local functions inlined.

        For a model without local functions, the two are the same.
        """
        model, survey = self._model, None
        if functions.local_functions(model):
            needed, survey = functions.survey(model, FAMILIES, self._options)
            inline(model, needed)
        self.decomposer.decompose()
        search = Search(FAMILIES.facts(model), self._options, store, self._failures)
        matches = find_sites(FAMILIES, search)
        return matches, survey or matches

    def _plan(self, store: Store) -> list[Replacement]:
        replacements: list[Replacement] = []
        for site in self._matches.sites:
            replacements.append(Replacement.of(self._matches.facts, site, self._options, store))
            self._progress("Planning", len(replacements), len(self._matches.sites))
        return replacements

    def _check(self, replacements: list[Replacement]) -> _Verdicts | None:
        """Returns the verdicts in the graph's order, or None if the sites must be matched anew."""
        checker = Checker(self._matches.facts, FAMILIES)
        verdicts: _Verdicts = []
        for replacement in reversed(replacements):
            self._progress("Checking", len(verdicts), len(replacements))
            verdicts.append((replacement, checker.judge(replacement)))
        # Other sites may share those weights, so none is applied before all are matched again.
        if imprecise := _imprecise_weights(verdicts):
            self._failures.imprecise |= imprecise
            return None
        self._report.checks += checker.count
        return verdicts

    def _passed(self, verdicts: _Verdicts) -> list[Replacement]:
        """Returns the replacements to apply, with their op names, and reports each verdict."""
        names = OpNames(self._model)
        named, waiting = [], set()
        for replacement, verdict in verdicts:
            site = replacement.site
            try:
                if verdict.fault:
                    warning = f"the {site.kind} at '{site.output.name}' is left alone"
                    self._report.warnings.append(f"{warning}: {verdict.fault}")
                    raise Refused(Code.CHECK, "it did not pass the check")
                named.append((names.assign(replacement), verdict))
            except Refused as refused:
                self._failures.failed.update((site.kind, output) for output in site.outputs)
                nodes = self._matches.facts.work_of(site)
                self.left_alone.add([refused.at(site.kind, site.output, nodes)])
                if site.PAYS_IN_GROUPS:
                    # The next round takes those groups that had no fault.
                    waiting.add(site.kind)
        passed = [(each, verdict) for each, verdict in named if each.site.kind not in waiting]
        for replacement, verdict in passed:
            _enter(self._report, replacement, verdict)
        return [replacement for replacement, _ in reversed(passed)]

    def _apply(self, replacements: list[Replacement]) -> None:
        facts, sites = self._matches.facts, [replacement.site for replacement in replacements]
        self._traces.note(facts, sites)
        apply(self._model, facts, replacements)
        for family in FAMILIES.with_kinds(site.kind for site in sites):
            family.after_round(facts)


def _imprecise_weights(verdicts: _Verdicts) -> dict[ir.Value, str]:
    """Returns the weights that lose too much as 16-bit integers, each with the reason."""
    found: dict[ir.Value, str] = {}
    for replacement, verdict in verdicts:
        if replacement.site.is_approximate and verdict.error > _MAX_INT16_ERROR:
            reason = f"16-bit integers would move its results by {verdict.error:.0e} of the largest"
            found |= {matrix.stored[0].source: reason for matrix in replacement.site.matrices}
    return found


def _enter(report: Report, replacement: Replacement, verdict: Verdict) -> None:
    report.sites.append(_describe(replacement))
    report.worst_error = max(report.worst_error, verdict.error)
    if verdict.rounding_error is not None:
        report.rounding_error = max(report.rounding_error or 0.0, verdict.rounding_error)
    if verdict.activation_error is not None:
        report.accuracy_level = ops.INTEGER_ACCURACY_LEVEL
        report.activation_error = max(report.activation_error or 0.0, verdict.activation_error)
    if replacement.site.is_approximate:
        report.precision = ops.INT16_PRECISION


def _describe(replacement: Replacement) -> FusedSite:
    site, spec, plan = replacement.site, replacement.spec, replacement.plan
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
        spec.description,
        "; ".join(filter(None, [plan.note, spec.note])) or None,
    )
