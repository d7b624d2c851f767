"""One round's search for sites, which the families continue one after another."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from glufuse import library
from glufuse.fusion.eligibility import Eligibility, Place
from glufuse.fusion.options import Options
from glufuse.fusion.site import Site
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts
from glufuse.graph.refusals import Code, Refusal, Refused
from glufuse.weights.store import Store

# A root rule tries to match a site that ends at a node. It takes the facts, that node and the kinds
# to skip, and yields refusals until it finds a site.
RootRule = Callable[[Facts, ir.Node, Collection[str]], Iterator[Site | Refusal]]


@dataclass
class CheckFailures:
    """What the check has rejected so far, which later rounds of matching must avoid."""

    failed: set[Place] = field(default_factory=set)  # the sites that must not be tried again
    # The stored tensors that lose too much as 16-bit integers, each with the reason.
    imprecise: dict[ir.Value, str] = field(default_factory=dict)


class Search:
    """What a family's `match` is given: the model's facts, and what earlier families have found.

    A family may add to `absorbed` and `claimed`. The sites that it yields are added to `sites` for
    it.
    """

    def __init__(
        self, facts: Facts, options: Options, store: Store, failures: CheckFailures
    ) -> None:
        self.facts, self.options, self.store, self.failures = facts, options, store, failures
        self.eligibility = Eligibility(facts, options, failures.failed)
        self.sites: list[Site] = []  # the sites that earlier families have found
        self.absorbed: set[Site] = set()  # those sites that have become part of a later one
        self.claimed: set[ir.Node] = set()  # the nodes that no later site may take

    def walk(self, rules: Mapping[str, RootRule]) -> list[Site | Refusal]:
        """Tries each op's rule on its nodes, and returns the sites and the refusals.

        It goes from the outputs back, so that the largest site is found first. A site claims its
        nodes whether or not it is eligible.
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
            # The site has grown forward into a later one. The next round finds what is left of it.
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


def one_op_rule(kind: str, read: Callable[[Facts, ir.Node], Site]) -> RootRule:
    """Returns the rule for an op that `read` either turns into a site or refuses."""

    def match(facts: Facts, root: ir.Node, skip: Collection[str]) -> Iterator[Site | Refusal]:
        if kind in skip:
            return
        try:
            if root.domain == ops.MICROSOFT and not library.has_cpu_kernel(root.op_type):
                reason = f"this ONNX Runtime cannot run a {root.op_type}, so it cannot be checked"
                raise Refused(Code.RUNTIME, reason)
            yield read(facts, root)
        except Refused as refusal:
            yield refusal.at(kind, root.outputs[0])

    return match
