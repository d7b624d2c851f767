"""Walking a model from its outputs back, so that the largest site claims its nodes first."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from glufuse.facts import Facts
from glufuse.families.elementwise import Elementwise
from glufuse.families.site import Site
from glufuse.formats.store import Store
from glufuse.graphs import op_name
from glufuse.match import activations, attention, attention_ops, cumsum, profit, xor_sum
from glufuse.match.growth import Growth
from glufuse.match.obstacles import Obstacles, Place
from glufuse.match.precision import Precision
from glufuse.match.regions import Regions
from glufuse.options import Options
from glufuse.refusals import Code, Refusal, Refused

Rule = Callable[[Facts, ir.Node, Collection[str]], Iterator[Site | Refusal]]

_FAMILIES = (activations, attention, attention_ops, cumsum, xor_sum)
_RULES: dict[str, Rule] = {root: family.match for family in _FAMILIES for root in family.ROOTS}
# Leaving one weight alone can split a site, and so change how another weight would be packed.
_MOST_GROWTHS = 4


@dataclass
class Matches:
    sites: list[Site]  # readers before the sites that they read
    refusals: list[Refusal]


@dataclass
class Lessons:
    """What the check has found, for the next round of matching."""

    failed: set[Place] = field(default_factory=set)
    imprecise: dict[ir.Value, str] = field(default_factory=dict)  # see Precision


def find_sites(
    facts: Facts,
    options: Options,
    store: Store,
    *,
    lessons: Lessons,
) -> Matches:
    obstacles = Obstacles(facts, options, lessons.failed)
    precision = Precision(facts, options, store, lessons.imprecise)
    regions = Regions(facts, options, obstacles)
    obstacles.respect_blocked_layout(regions.claimed)
    found, claimed = _without_weights(facts, obstacles, options.skip, regions.claimed)
    pointwise = [site for site in found.sites if isinstance(site, Elementwise)]
    for _ in range(_MOST_GROWTHS):
        growth = Growth(facts, store, precision, obstacles, pointwise, claimed, options.skip)
        twice = set() if options.everywhere else profit.held_twice(facts, growth.sites)
        if not twice:
            break
        obstacles.held_twice |= twice
    unused = growth.absorbed | {site for site in pointwise if not site.has_op}
    sites = [site for site in (*regions.sites, *found.sites, *growth.sites) if site not in unused]
    sites.sort(key=lambda site: facts.position(site.place(facts)), reverse=True)
    refusals = [*found.refusals, *_shared_swishes(facts, sites, options.skip), *growth.refusals]
    refusals += regions.refusals
    return Matches(sites, sorted(refusals, key=lambda refusal: facts.position(refusal.output)))


def _without_weights(
    facts: Facts, obstacles: Obstacles, skip: Collection[str], taken: Collection[ir.Node]
) -> tuple[Matches, set[ir.Node]]:
    """Also gives the nodes that these sites claim, whether or not they are fused."""
    sites: list[Site] = []
    refusals: dict[ir.Value, Refusal] = {}
    claimed, replaced = set(taken), set(taken)
    for node in reversed(facts.nodes):
        if node in claimed or not node.outputs or op_name(node) not in _RULES:
            continue
        site = _first_site(facts, node, skip, refusals)
        if site is None:
            continue
        nodes = facts.freed_by(site)
        if taken and not set(facts.work_of(site)).isdisjoint(taken):
            continue
        claimed |= nodes
        # It has grown forward into a later site. The next round finds what is left of it.
        if any(output.producer() in replaced for output in site.outputs):
            continue
        if isinstance(site, Elementwise) and not site.has_op:
            sites.append(site)
            continue
        for value in (output for member in nodes for output in member.outputs):
            # What was said of a larger product is moot, unless this is the Swish of a refused GLU.
            if value in refusals and (site.kind != "Swish" or refusals[value].kind == "Swish"):
                del refusals[value]
        try:
            obstacles.require_none(site)
        except Refused as refused:
            refusals[site.output] = refused.at(site.kind, site.output)
            continue
        if not obstacles.has_failed(site):
            sites.append(site)
            replaced |= nodes
    return Matches(sites, list(refusals.values())), claimed


def _first_site(
    facts: Facts, node: ir.Node, skip: Collection[str], refusals: dict[ir.Value, Refusal]
) -> Site | None:
    try:
        for result in _RULES[op_name(node)](facts, node, skip):
            if isinstance(result, Site):
                return result
            refusals.setdefault(result.output, result)
    except Refused:  # a node that lacks an input
        pass
    return None


def _shared_swishes(facts: Facts, sites: list[Site], skip: Collection[str]) -> Iterator[Refusal]:
    for site in sites if "SwiGLU" not in skip else ():
        if site.kind != "Swish" or facts.sole_reader(site.output):
            continue
        for reader in facts.readers(site.output):
            if op_name(reader) == "Mul" and not any(
                facts.is_constant(v) for v in reader.inputs if v
            ):
                reason = "the result of its Swish is read elsewhere"
                yield Refusal("SwiGLU", site.output, Code.READ_ELSEWHERE, reason)
                break
