"""What a run of the pass did. The field names are also the JSON keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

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
    cpu_class: str | None = None
    warnings: list[str] = field(default_factory=list)
    precision: str | None = None  # "int16" if some site computes in it, so that results change

    @property
    def counts(self) -> dict[str, int]:
        """The number of fused sites of each kind."""
        return dict(Counter(site.kind for site in self.sites))

    def to_dict(self) -> dict[str, Any]:
        return {"counts": self.counts, **asdict(self)}
