"""What a run of the pass did. The field names are also the JSON keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from glufuse import report_text

KEEP_THE_ORIGINAL = "keep using the original"
REGISTER = (
    "register the library in the session's options, with "
    "options.register_custom_ops_library(glufuse.library_path())"
)

# Called with the name of the current step, how much of it is done, and its total (0 if unknown).
Progress = Callable[[str, int, int], None]


def silent(step: str, done: int, total: int) -> None:
    """The default Progress."""


@dataclass(frozen=True)
class FusedSite:
    kind: str
    op: str
    output: str
    dtype: str
    tile: int
    workspace_bytes: int
    workspace_min: int
    workspace_max: int | None
    shared_workspace_bytes: int
    weights: str | None
    note: str | None


@dataclass(frozen=True)
class LeftAlone:
    kind: str
    output: str
    reason: str
    code: str = ""  # for programs: the reason's wording may change


@dataclass
class Report:
    target: str
    nodes_before: int
    nodes_after: int
    sites: list[FusedSite] = field(default_factory=list)
    left_alone: list[LeftAlone] = field(default_factory=list)
    checks: int = 0
    worst_error: float = 0.0
    rounding_error: float | None = None
    warnings: list[str] = field(default_factory=list)
    precision: str | None = None  # "int16" if some site computes in it, so that results change
    coverage: float = 0.0  # the share of `multiply_adds` that runs in fused nodes
    multiply_adds: float = 0.0  # with weights, for one token or one pixel of the input
    weight_bytes_before: int = 0
    weight_bytes_after: int = 0
    why_nothing: str | None = None  # if no site was fused
    next_step: str = KEEP_THE_ORIGINAL
    models: dict[str, Report] = field(default_factory=dict)  # of a folder, by their paths in it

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
        return report_text.describe(self)


def report_from_dict(facts: Mapping[str, Any]) -> Report:
    """Undoes `to_dict`, for one model."""
    report = Report(**{known.name: facts[known.name] for known in fields(Report)})
    report.sites = [FusedSite(**site) for site in facts["sites"]]
    report.left_alone = [LeftAlone(**near) for near in facts["left_alone"]]
    return report


def total_of(models: dict[str, Report]) -> Report:
    # What the largest fused model needs next is what the folder needs.
    lead = max(
        models.values(), key=lambda own: (own.next_step != KEEP_THE_ORIGINAL, own.multiply_adds)
    )
    total = Report(lead.target, 0, 0, next_step=lead.next_step, models=models)
    fused = 0.0
    for name, own in models.items():
        total.nodes_before += own.nodes_before
        total.nodes_after += own.nodes_after
        total.sites += own.sites
        total.left_alone += own.left_alone
        total.checks += own.checks
        total.worst_error = max(total.worst_error, own.worst_error)
        if own.rounding_error is not None:
            total.rounding_error = max(total.rounding_error or 0.0, own.rounding_error)
        total.warnings += [f"{name}: {warning}" for warning in own.warnings]
        total.precision = total.precision or own.precision
        total.multiply_adds += own.multiply_adds
        fused += own.coverage * own.multiply_adds
        total.weight_bytes_before += own.weight_bytes_before
        total.weight_bytes_after += own.weight_bytes_after
    total.coverage = fused / total.multiply_adds if total.multiply_adds else 0.0
    total.why_nothing = None if total.sites else lead.why_nothing
    return total
