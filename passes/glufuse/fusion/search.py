"""One round's search for sites, which the families carry on one after another."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from glufuse.fusion.eligibility import Eligibility, Place
from glufuse.fusion.options import Options
from glufuse.fusion.site import Site
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts
from glufuse.graph.refusals import Refusal, Refused
from glufuse.weights.store import Store

# Yields the refusals at a node, until it finds a site that ends there.
RootRule = Callable[[Facts, ir.Node, Collection[str]], Iterator[Site | Refusal]]


@dataclass
class CheckFailures:
    """What the check has found, for the next round of matching."""

    failed: set[Place] = field(default_factory=set)
    # The stored tensors that lose too much as 16-bit integers, each with the reason.
    imprecise: dict[ir.Value, str] = field(default_factory=dict)


class Search:
    def __init__(
        self, facts: Facts, options: Options, store: Store, failures: CheckFailures
    ) -> None:
        self.facts, self.options, self.store, self.failures = facts, options, store, failures
        self.eligibility = Eligibility(facts, options, failures.failed)
        self.sites: list[Site] = []  # of the earlier families
        self.absorbed: set[Site] = set()  # those of them that a later site has taken in
        self.claimed: set[ir.Node] = set()  # the nodes that no later site may take

    def walk(self, rules: Mapping[str, RootRule]) -> list[Site | Refusal]:
        """Tries the rule for each op, from the outputs back, so that the largest site comes first.

        A site claims its nodes whether or not it is eligible.
        """
        facts, taken = self.facts, frozenset(self.claimed)
        sites: list[Site] = []
        refusals: dict[ir.Value, Refusal] = {}
        replaced = set(taken)
        for node in reversed(facts.nodes):
            if node in self.claimed or not node.outputs or op_name(node) not in rules:
                continue
            site = self._first_site(rules[op_name(node)], node, refusals)
            if site is None or (taken and not taken.isdisjoint(facts.work_of(site))):
                continue
            nodes = facts.freed_by(site)
            self.claimed |= nodes
            # It has grown forward into a later site. The next round finds what is left of it.
            if any(output.producer() in replaced for output in site.outputs):
                continue
            if not site.has_op:
                sites.append(site)
                continue
            for value in (output for member in nodes for output in member.outputs):
                if value in refusals and site.supersedes(refusals[value]):
                    del refusals[value]
            if refusal := self.eligibility.refusal(site):
                refusals[site.output] = refusal
            elif not self.eligibility.has_failed(site):
                sites.append(site)
                replaced |= nodes
        return [*sites, *refusals.values()]

    def _first_site(
        self, rule: RootRule, node: ir.Node, refusals: dict[ir.Value, Refusal]
    ) -> Site | None:
        with contextlib.suppress(Refused):  # the node lacks an input
            for result in rule(self.facts, node, self.options.skip):
                if isinstance(result, Site):
                    return result
                refusals.setdefault(result.output, result)
        return None
