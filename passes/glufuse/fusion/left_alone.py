"""The report's list of what is not fused. It includes every node that does work with weights.

The matchers explain the near misses. Any other node that `coverage` finds gets the general reason
for its op.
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
    # Its nodes, by the names of their outputs, since the nodes may belong to a copy of the model.
    covers: frozenset[str]
    multiply_adds: float = 0.0

    @classmethod
    def of(cls, refusal: Refusal) -> _Entry:
        nodes = refusal.nodes or filter(None, [refusal.output.producer()])
        name = refusal.output.name or ""
        place = LeftAlone(refusal.kind, name, refusal.reason, refusal.code.value)
        return cls(place, frozenset(_output(node).name or "" for node in nodes if node.outputs))


class LeftAloneList:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._later: dict[str, _Entry] = {}

    def add(self, refusals: Iterable[Refusal]) -> None:
        """Records refusals. Call it before the model is edited, while values have their names."""
        self._entries += map(_Entry.of, refusals)

    def add_later(self, refusals: Iterable[Refusal]) -> None:
        """Records a later round's refusals, which are listed only for nodes that have no other."""
        self._later = _by_node(map(_Entry.of, refusals)) | self._later

    def finish(
        self,
        sites: Iterable[FusedSite],
        coverage: Coverage,
        skipped: Callable[[str], Refused | None],
    ) -> list[LeftAlone]:
        """Returns the list, with the largest share of the work first.

        `skipped` returns the reason why a kind was not tried, or None if it was.
        """
        fused = {(site.kind, site.output) for site in sites}
        entries = [x for x in self._entries if (x.place.kind, x.place.output) not in fused]
        by_node, listed = _by_node(entries), set(map(id, entries))
        for use, op, multiply_adds in coverage.unfused:
            output = _output(use.node)
            entry = by_node.get(output.name or "") or self._later.get(output.name or "")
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
    """Returns the node's first output that has a name. A recurrent op may omit its first."""
    return next((value for value in node.outputs if value.name), node.outputs[0])


def _by_node(entries: Iterable[_Entry]) -> dict[str, _Entry]:
    """Maps each node to the entry about it that has the fewest nodes, and so is most specific."""
    by_node = {}
    for entry in sorted(entries, key=lambda entry: -len(entry.covers)):
        by_node.update(dict.fromkeys(entry.covers, entry))
    return by_node
