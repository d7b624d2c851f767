"""A report in words: was it worth it, what now, and then the details."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from glufuse.errors import plain

if TYPE_CHECKING:
    from glufuse.report import FusedSite, LeftAlone, Report

_MOST_NAMES = 3
_QUOTED = re.compile(r" '.*?'")


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [list(map(plain, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def describe(report: Report) -> str:
    parts = (_summary, _models, _plans, _refusals, _warnings)
    paragraphs = ("\n".join(map(plain, part(report))) for part in parts)
    return "\n\n".join(filter(None, paragraphs))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _size(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{count} B"


def _share(coverage: float) -> str:
    """Only none is 0%, and only all is 100%."""
    return f"{coverage if coverage in (0, 1) else min(max(coverage, 0.01), 0.99):.0%}"


def _weights(report: Report) -> str:
    return f"{_size(report.weight_bytes_before)} -> {_size(report.weight_bytes_after)}"


def _summary(report: Report) -> Iterator[str]:
    if not report.sites:
        yield f"Nothing to fuse. {report.why_nothing}."
    elif report.multiply_adds:
        share, sites = _share(report.coverage), _count(len(report.sites), "site")
        yield f"Fused: {share} of the multiply-adds with weights, at {sites}."
    else:
        yield f"Fused: {_count(len(report.sites), 'site')}. The model multiplies by no weights."
    if report.sites and report.lossless:
        yield f"Weights: {_weights(report)}, lossless."
    elif report.sites:
        how = f"With precision {report.precision}" if report.precision else "Rounded"
        moved = f"by up to {report.rounding_error:.1e} of a site's largest"
        yield f"Weights: {_weights(report)}, lossy. {how}, results change {moved}."
    yield f"Next: {report.next_step}."


def _models(report: Report) -> Iterator[str]:
    rows = [
        (name, _share(own.coverage), _weights(own), str(len(own.sites)), own.why_nothing or "")
        for name, own in report.models.items()
    ]
    if len(rows) > 1:
        yield from table([("Model", "Fused", "Weights", "Sites", ""), *rows])


def _span(numbers: Sequence[int]) -> str:
    least, most = min(numbers), max(numbers)
    return f"{least:,}" if least == most else f"{least:,}-{most:,}"


def _plan_row(sites: Sequence[FusedSite]) -> Sequence[str]:
    first, workspace = sites[0], _span([site.workspace_bytes for site in sites]) + " B"
    if any(shared := [site.shared_workspace_bytes for site in sites]):
        workspace += f" + {_span(shared)} B shared"
    tile = _span([site.tile for site in sites])
    return str(len(sites)), first.kind, first.op, first.dtype, tile, workspace, first.weights or ""


def _plans(report: Report) -> Iterator[str]:
    groups: dict[object, list[FusedSite]] = defaultdict(list)
    for site in report.sites:
        groups[site.kind, site.op, site.dtype, site.weights].append(site)
    if groups:
        weights = "Weights" if any(site.weights for site in report.sites) else ""
        header = ("Sites", "Kind", "Op", "Type", "Tile", "Workspace", weights)
        yield from table([header, *map(_plan_row, groups.values())])
        for kind, note in dict.fromkeys((s.kind, s.note) for s in report.sites if s.note):
            yield f"{kind}: {note}"
        nodes = f"{report.nodes_before:,} -> {report.nodes_after:,}"
        yield f"Nodes: {nodes}, planned for {report.target}"
    if report.checks:
        checks = _count(report.checks, "check")
        yield f"Worst error in {checks}: {report.worst_error:.1e} of the largest result"


def _refusals(report: Report) -> Iterator[str]:
    """Reasons that differ only in the names that they quote are one, told by its first."""
    groups: dict[object, list[LeftAlone]] = defaultdict(list)
    for near in report.left_alone:
        groups[near.kind, _QUOTED.sub("", near.reason)].append(near)
    for group in groups.values():
        names = ", ".join(near.output for near in group[:_MOST_NAMES])
        more = f" and {len(group) - _MOST_NAMES} more" if len(group) > _MOST_NAMES else ""
        yield f"Left alone: {group[0].kind} at {names}{more}: {group[0].reason}"


def _warnings(report: Report) -> Iterator[str]:
    return (f"Warning: {warning}" for warning in report.warnings)
