"""The entries of a report's two lists. The field names are also the JSON keys."""

from __future__ import annotations

from dataclasses import dataclass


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
    multiply_adds: float = 0.0  # with weights, as `Report.multiply_adds` counts them
    # Its share of the model's multiply-adds, or in a folder's report of those of all the models.
    share: float = 0.0
