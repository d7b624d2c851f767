"""The report's list of what is not fused, which misses no node that does work with weights.

The matchers explain the places that are nearly sites. Any other node that `coverage` finds gets
the reason that its op has in general.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import onnx_ir as ir

from glufuse.fusion.coverage import Coverage
from glufuse.graph.refusals import Refusal, Refused
from glufuse.report.entries import FusedSite, LeftAlone


@dataclass
class _Entry:
    place: LeftAlone
    covers: frozenset[str]  # the names of its nodes, since the nodes may belong to a copy
    multiply_adds: float = 0.0

    @classmethod
    def of(cls, refusal: Refusal) -> _Entry:
        nodes = refusal.nodes or filter(None, [refusal.output.producer()])
        name = refusal.output.name or ""
        place = LeftAlone(refusal.kind, name, refusal.reason, refusal.code.value)
        return cls(place, frozenset(_output(node).name or "" for node in nodes))


class LeftAloneList:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def add(self, refusals: Iterable[Refusal]) -> None:
        """Call it before the model is edited, while the values have their names."""
        self._entries += map(_Entry.of, refusals)

    def finish(
        self,
        sites: Iterable[FusedSite],
        last_refusals: Iterable[Refusal],
        coverage: Coverage,
        skipped: Callable[[str], Refused | None],
    ) -> list[LeftAlone]:
        """The largest share of the work comes first. `skipped` tells why a kind was not tried."""
        fused = {(site.kind, site.output) for site in sites}
        entries = [x for x in self._entries if (x.place.kind, x.place.output) not in fused]
        # A later round sees some places for the first time, once their neighbours are fused.
        later = _by_node(map(_Entry.of, last_refusals))
        by_node, listed = _by_node(entries), set(map(id, entries))
        for use, op, multiply_adds in coverage.unfused:
            output = _output(use.node)
            entry = by_node.get(output.name or "") or later.get(output.name or "")
            if entry is None:
                entry = _Entry.of((skipped(op.kind) or op.explain(use)).at(op.kind, output))
            if id(entry) not in listed:
                listed.add(id(entry))
                entries.append(entry)
            entry.multiply_adds += multiply_adds
        entries.sort(key=lambda entry: -entry.multiply_adds)
        total = coverage.total or 1
        return [
            replace(x.place, multiply_adds=x.multiply_adds, share=x.multiply_adds / total)
            for x in entries
        ]


def _output(node: ir.Node) -> ir.Value:
    """The first that has a name. A recurrent op may omit its first."""
    return next((value for value in node.outputs if value.name), node.outputs[0])


def _by_node(entries: Iterable[_Entry]) -> dict[str, _Entry]:
    """Of several entries about one node, the one with the fewest nodes says most about it."""
    by_node = {}
    for entry in sorted(entries, key=lambda entry: -len(entry.covers)):
        by_node.update(dict.fromkeys(entry.covers, entry))
    return by_node
