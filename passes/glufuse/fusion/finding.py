"""Asking each family in turn for its sites. Nothing here changes the model."""

from __future__ import annotations

from dataclasses import dataclass

from glufuse.fusion.family import Families
from glufuse.fusion.search import Search
from glufuse.fusion.site import Site
from glufuse.graph.facts import Facts
from glufuse.graph.refusals import Refusal


@dataclass
class Matches:
    facts: Facts  # the facts of the model that was searched
    sites: list[Site]  # each comes before the sites whose outputs it reads
    refusals: list[Refusal]  # in the graph's order


def find_sites(families: Families, search: Search) -> Matches:
    facts, refusals = search.facts, []
    for family in families:
        for result in list(family.match(search)):
            if isinstance(result, Site):
                search.sites.append(result)
            else:
                refusals.append(result)
    sites = [site for site in search.sites if site.has_op and site not in search.absorbed]
    sites.sort(key=lambda site: facts.position(site.place(facts)), reverse=True)
    refusals.sort(key=lambda refusal: facts.position(refusal.output))
    return Matches(facts, sites, refusals)
