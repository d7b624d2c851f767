"""The tables and phrases of a report's text."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from glufuse.errors import plain
from glufuse.report.entries import FusedSite, LeftAlone

_MAX_NAMES = 3
_QUOTED = re.compile(r" '.*?'")


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [list(map(plain, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some_of(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + rest


def size(total: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if total >= scale:
            return f"{total / scale:.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{total} B"


def percent(share: float) -> str:
    """Formats a share as a percentage, without ever rounding it to 0% or to 100%."""
    if 0 < share < 0.0001:
        return "under 0.01%"
    if 0 < share < 0.01:
        return f"{100 * share:.1g}%" if share < 0.0095 else "under 1%"
    return "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def _span(numbers: Sequence[int]) -> str:
    low, high = min(numbers), max(numbers)
    return f"{low:,}" if low == high else f"{low:,}-{high:,}"


def _plan_row(sites: Sequence[FusedSite]) -> Sequence[str]:
    first, workspace = sites[0], _span([site.workspace_bytes for site in sites]) + " B"
    if any(shared := [site.shared_workspace_bytes for site in sites]):
        workspace += f" + {_span(shared)} B shared"
    tile = _span([site.tile for site in sites])
    return str(len(sites)), first.kind, first.op, first.dtype, tile, workspace, first.weights or ""


def plans(sites: Sequence[FusedSite]) -> Iterator[str]:
    groups: dict[object, list[FusedSite]] = defaultdict(list)
    for site in sites:
        groups[site.kind, site.op, site.dtype, site.weights].append(site)
    weights = "Weights" if any(site.weights for site in sites) else ""
    header = ("Sites", "Kind", "Op", "Type", "Tile", "Workspace", weights)
    yield from table([header, *map(_plan_row, groups.values())])
    for kind, note in dict.fromkeys((site.kind, site.note) for site in sites if site.note):
        yield f"{kind}: {note}"


def left_alone(places: Sequence[LeftAlone]) -> Iterator[str]:
    """Yields a line for each kind and reason, with the largest share of the work first.

    Reasons that differ only in the names that they quote share a line, which shows the first.
    """
    groups: dict[object, list[LeftAlone]] = defaultdict(list)
    for place in places:
        groups[place.kind, _QUOTED.sub("", place.reason)].append(place)
    shares = {key: sum(place.share for place in group) for key, group in groups.items()}
    for key in sorted(groups, key=lambda key: -shares[key]):
        group = groups[key]
        where = some_of([place.output for place in group])
        if shares[key]:
            where += f" ({percent(round(shares[key], 12))} of the multiply-adds)"
        yield f"Left alone: {group[0].kind} at {where}: {group[0].reason}"
