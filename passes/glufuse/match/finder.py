"""Walking a model from its outputs back, so that the largest site claims its nodes first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from glufuse.graphs import op_name
from glufuse.match import activations, cumsum, mlp, profit, xor_sum
from glufuse.match.facts import Facts
from glufuse.match.obstacles import Obstacles
from glufuse.match.sites import Refusal, Refused, Site
from glufuse.options import Options

Rule = Callable[[Facts, ir.Node, Collection[str]], Iterator[Site | Refusal]]
Place = tuple[str, ir.Value]  # a site's kind and output

_RULES: dict[str, Rule] = {
    root: family.match for family in (activations, cumsum, xor_sum) for root in family.ROOTS
}


@dataclass
class Matches:
    sites: list[Site]  # readers before the sites that they read
    refusals: list[Refusal]


def find_sites(
    facts: Facts, options: Options, *, respect_layout: bool, failed: Collection[Place] = ()
) -> Matches:
    """`failed` are the sites that the check has turned down."""
    obstacles = Obstacles(facts, options, respect_layout)
    sites: list[Site] = []
    refusals: dict[ir.Value, Refusal] = {}
    claimed: set[ir.Node] = set()
    for node in reversed(facts.nodes):
        if node in claimed or not node.outputs or op_name(node) not in _RULES:
            continue
        site = _first_site(facts, node, options.skip, refusals)
        if site is None:
            continue
        nodes = facts.freed_by(site)
        claimed |= nodes
        for value in (output for member in nodes for output in member.outputs):
            # What was said of a larger product is moot, unless this is the Swish of a refused GLU.
            if value in refusals and (site.kind != "Swish" or refusals[value].kind == "Swish"):
                del refusals[value]
        if reason := obstacles.why_left_alone(site):
            refusals[site.output] = Refusal(site.kind, site.output, reason)
        elif (site.kind, site.output) not in failed:
            sites.append(site)
    found = [*refusals.values(), *_shared_swishes(facts, sites, options.skip)]
    if "MLP" not in options.skip:
        sites = _grow_blocks(facts, sites, options, claimed, found, failed)
    # A block's place is that of its last node.
    sites.sort(key=lambda site: facts.position(site.output), reverse=True)
    return Matches(sites, found[::-1])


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
        gated = any(
            op_name(reader) == "Mul" and not any(facts.is_constant(v) for v in reader.inputs if v)
            for reader in facts.readers(site.output)
        )
        if site.kind == "Swish" and gated and facts.sole_reader(site.output) is None:
            yield Refusal("SwiGLU", site.output, "the result of its Swish is read elsewhere")


def _grow_blocks(
    facts: Facts,
    sites: list[Site],
    options: Options,
    claimed: set[ir.Node],
    refusals: list[Refusal],
    failed: Collection[Place],
) -> list[Site]:
    blocks: dict[Site, Site] = {}
    inside: set[ir.Node] = set()
    for site in sites:
        try:
            block = mlp.grow(facts, site, claimed) if site.gate and site.kind != "Swish" else None
        except Refused as refusal:
            refusals.append(Refusal("MLP", site.output, str(refusal)))
            continue
        if block and (block.kind, block.output) not in failed:
            blocks[site] = block
            nodes = facts.between(block.operands, block.output)
            inside.update(nodes)
            claimed.update(nodes)
    is_shared = functools.cache(lambda weight: profit.is_read_elsewhere(facts, weight, inside))
    for site, block in [] if options.everywhere else list(blocks.items()):
        assert block.block is not None
        if shared := next(filter(is_shared, (w.source for w in block.block.stored)), None):
            reason = f"the weight '{shared.name}' is read elsewhere, so it would be held twice"
            refusals.append(Refusal("MLP", site.output, reason))
            del blocks[site]
    return [blocks.get(site, site) for site in sites]
