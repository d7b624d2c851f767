"""Walking a model from its outputs back, so that the largest site claims its nodes first."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from glufuse import ops
from glufuse.match import activations, cumsum, mlp, profit, xor_sum
from glufuse.match.facts import Facts, op_name
from glufuse.match.sites import Refusal, Refused, Site
from glufuse.options import Options

Rule = Callable[[Facts, ir.Node, Collection[str]], Iterator[Site | Refusal]]

_RULES: dict[str, Rule] = {
    root: family.match for family in (activations, cumsum, xor_sum) for root in family.ROOTS
}


@dataclass
class Matches:
    sites: list[Site]  # readers before the sites that they read
    refusals: list[Refusal]


def find_sites(facts: Facts, options: Options, *, respect_layout: bool) -> Matches:
    blocked = profit.blocked_values(facts) if respect_layout else set()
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
        if reason := _why_left_alone(facts, site, options, blocked):
            refusals[site.output] = Refusal(site.kind, site.output, reason)
        else:
            sites.append(site)
    found = [*refusals.values(), *_shared_swishes(facts, sites, options.skip)]
    if "MLP" not in options.skip:
        sites = _grow_blocks(facts, sites, options, claimed, found)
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


def _why_left_alone(
    facts: Facts, site: Site, options: Options, blocked: set[ir.Value]
) -> str | None:
    if 0 in (facts.shape(site.inputs[0]) or ()):
        return "it is statically empty"
    if site.dtype == ops.BFLOAT16 and not options.target.has_bfloat16:
        return f"{options.target.name} has no bfloat16"
    reason = profit.why_unprofitable(facts, site, blocked)
    return reason if not options.everywhere or reason == profit.BLOCKED_LAYOUT_REASON else None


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
) -> list[Site]:
    blocks: dict[Site, Site] = {}
    inside: set[ir.Node] = set()
    for site in sites:
        try:
            if site.gate and site.kind != "Swish" and (block := mlp.grow(facts, site, claimed)):
                blocks[site] = block
                nodes = facts.between(block.operands, block.output)
                inside.update(nodes)
                claimed.update(nodes)
        except Refused as refusal:
            refusals.append(Refusal("MLP", site.output, str(refusal)))
    for site, block in list(blocks.items()):
        if not options.everywhere and (name := profit.shared_weight(facts, block, inside)):
            reason = f"the weight '{name}' is read elsewhere, so it would be held twice"
            refusals.append(Refusal("MLP", site.output, reason))
            del blocks[site]
    return [blocks.get(site, site) for site in sites]
