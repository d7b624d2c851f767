"""What a run of the pass did. The field names are also the JSON keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from glufuse.errors import plain
from glufuse.report import text
from glufuse.report.entries import FusedSite, LeftAlone

KEEP_THE_ORIGINAL = "keep using the original"
NEEDS_NO_LIBRARY = "use it in place of the original; it does not need the library"
REGISTER = (
    "register the library in the session's options, with "
    "options.register_custom_ops_library(glufuse.library_path())"
)


@dataclass
class Report:
    target: str
    nodes_before: int
    nodes_after: int
    sites: list[FusedSite] = field(default_factory=list)
    left_alone: list[LeftAlone] = field(default_factory=list)  # the largest share first
    checks: int = 0
    worst_error: float = 0.0
    rounding_error: float | None = None
    warnings: list[str] = field(default_factory=list)
    precision: str | None = None  # "int16" if some site computes in it, so that results change
    accuracy_level: int | None = None  # 4 if some product was raised to it, so that results change
    activation_error: float | None = None  # how far that moved a fused site, at most
    logits: str | None = None  # "last" if that option was given, and applies to the model
    unpad: bool = False  # whether that option was given, and the model now skips padding
    why_padded: str | None = None  # the reason, if that option was given and could not be followed
    # The results of the selections of rows that were moved up, so that fewer rows are computed.
    moved_selections: list[str] = field(default_factory=list)
    suggestions: list[str] = field(default_factory=list)  # options that would gain more
    has_changed: bool = False  # whether the model differs from the one that was given
    coverage: float = 0.0  # the share of `multiply_adds` that runs in fused nodes
    multiply_adds: float = 0.0  # with weights, for one token or one pixel of the input
    weight_bytes_before: int = 0
    weight_bytes_after: int = 0
    is_worthwhile: bool = False  # whether enough is fused for the library to gain anything
    why_nothing: str | None = None  # the reason, if no site was fused
    next_step: str = KEEP_THE_ORIGINAL
    # For a folder, the report of each model, by its path in the folder.
    models: dict[str, Report] = field(default_factory=dict)

    @property
    def lossless(self) -> bool:
        """Whether every weight kept its value."""
        return self.rounding_error is None

    @property
    def counts(self) -> dict[str, int]:
        """The number of fused sites of each kind."""
        return dict(Counter(site.kind for site in self.sites))

    def to_dict(self) -> dict[str, Any]:
        models = {name: report.to_dict() for name, report in self.models.items()}
        own = asdict(replace(self, models={}))
        return {"counts": self.counts, "lossless": self.lossless, **own, "models": models}

    def __str__(self) -> str:
        """Says whether fusing was worth it and what to do next, and then gives the details."""
        warnings = (f"Warning: {warning}" for warning in self.warnings)
        parts = self._summary(), self._models(), self._plans(), text.left_alone(self.left_alone)
        paragraphs = ("\n".join(map(plain, lines)) for lines in (*parts, warnings))
        return "\n\n".join(filter(None, paragraphs))

    def _weights(self) -> str:
        return f"{text.size(self.weight_bytes_before)} -> {text.size(self.weight_bytes_after)}"

    def _summary(self) -> Iterator[str]:
        sites = text.count(len(self.sites), "site")
        share = f"{text.percent(self.coverage)} of the multiply-adds with weights"
        if not self.sites:
            yield f"Nothing to fuse. {self.why_nothing}."
        elif not self.is_worthwhile:
            yield f"Nothing worth having is gained. What is fused is {share}, at {sites}."
        elif self.multiply_adds:
            yield f"Fused: {share}, at {sites}."
        else:
            yield f"Fused: {sites}. The model multiplies by no weights."
        if self.sites and self.lossless:
            yield f"Weights: {self._weights()}, lossless."
        elif self.sites:
            how = f"With precision {self.precision}" if self.precision else "Rounded"
            moved = f"by up to {self.rounding_error:.1e} of a site's largest"
            yield f"Weights: {self._weights()}, lossy. {how}, results change {moved}."
        yield from self._changes()
        yield f"Next: {self.next_step}."
        yield from self.suggestions

    def _changes(self) -> Iterator[str]:
        if self.accuracy_level:
            change = f"At accuracy level {self.accuracy_level}, activations are rounded to 8 bits"
            if self.activation_error is None:
                yield f"{change}, so results change. `glufuse verify` measures by how much."
            else:
                moved = f"by up to {self.activation_error:.1e} of a site's largest"
                yield f"{change}, so results change {moved}."
        if self.logits:
            yield "Logits: only those of each sequence's last real token are returned."
        if self.unpad:
            yield "Padding: no work is done for it, and its positions in the outputs are zeros."
        if self.moved_selections:
            names = text.some_of(self.moved_selections)
            yield f"Only the rows that are read are computed, for {names}."

    def _models(self) -> Iterator[str]:
        rows = [("Model", "Fused", "Weights", "Sites", "")]
        for name, own in self.models.items():
            share, sites = text.percent(own.coverage), str(len(own.sites))
            rows.append((name, share, own._weights(), sites, own.why_nothing or ""))
        if len(self.models) > 1:
            yield from text.table(rows)

    def _plans(self) -> Iterator[str]:
        if self.sites:
            yield from text.plans(self.sites)
            yield f"Nodes: {self.nodes_before:,} -> {self.nodes_after:,}, planned for {self.target}"
        if self.checks:
            checks = text.count(self.checks, "check")
            yield f"Worst error in {checks}: {self.worst_error:.1e} of the largest result"


def report_from_dict(facts: Mapping[str, Any]) -> Report:
    """Rebuilds the report of one model from the result of `Report.to_dict`."""
    report = Report(**{known.name: facts[known.name] for known in fields(Report)})
    report.sites = [FusedSite(**site) for site in facts["sites"]]
    report.left_alone = [LeftAlone(**place) for place in facts["left_alone"]]
    return report


def total_of(models: dict[str, Report]) -> Report:
    """Returns a folder's report, which sums up the reports of its models."""
    # What the largest fused model needs next is what the folder needs.
    lead = max(
        models.values(),
        key=lambda own: (own.is_worthwhile, own.next_step != KEEP_THE_ORIGINAL, own.multiply_adds),
    )
    total = Report(lead.target, 0, 0, next_step=lead.next_step, models=models)
    fused = 0.0
    for name, own in models.items():
        total.nodes_before += own.nodes_before
        total.nodes_after += own.nodes_after
        total.sites += own.sites
        total.left_alone += own.left_alone
        total.is_worthwhile |= own.is_worthwhile
        total.checks += own.checks
        total.worst_error = max(total.worst_error, own.worst_error)
        if own.rounding_error is not None:
            total.rounding_error = max(total.rounding_error or 0.0, own.rounding_error)
        total.warnings += [f"{name}: {warning}" for warning in own.warnings]
        total.precision = total.precision or own.precision
        total.accuracy_level = total.accuracy_level or own.accuracy_level
        if own.activation_error is not None:
            total.activation_error = max(total.activation_error or 0.0, own.activation_error)
        total.logits = total.logits or own.logits
        total.unpad |= own.unpad
        total.moved_selections += own.moved_selections
        total.suggestions += [x for x in own.suggestions if x not in total.suggestions]
        total.has_changed |= own.has_changed
        total.multiply_adds += own.multiply_adds
        fused += own.coverage * own.multiply_adds
        total.weight_bytes_before += own.weight_bytes_before
        total.weight_bytes_after += own.weight_bytes_after
    total.coverage = fused / total.multiply_adds if total.multiply_adds else 0.0
    whole = total.multiply_adds or 1
    places = [replace(place, share=place.multiply_adds / whole) for place in total.left_alone]
    total.left_alone = sorted(places, key=lambda place: -place.share)
    total.why_nothing = None if total.sites else lead.why_nothing
    return total
