"""Which of a model's local functions hold a part of a site, and so have to be inlined."""

from __future__ import annotations

import onnx_ir as ir

from glufuse.fusion.decomposing import Decomposer
from glufuse.fusion.family import Families
from glufuse.fusion.finding import Matches, find_sites
from glufuse.fusion.options import Options
from glufuse.fusion.search import CheckFailures, Search
from glufuse.fusion.site import Site
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts
from glufuse.graph.inlining import can_inline, inline
from glufuse.weights.store import Store

_OWNER = "glufuse.function"


def local_functions(model: ir.Model) -> list[ir.OperatorIdentifier]:
    return [name for name in model.functions if name[0] != ops.DOMAIN]


def survey(
    model: ir.Model, families: Families, options: Options
) -> tuple[set[ir.OperatorIdentifier], Matches]:
    """Matches a fully inlined copy. Returns the functions to inline, and the copy's matches."""
    copy, names = model.clone(), local_functions(model)
    for index, name in enumerate(names):
        for node in copy.functions[name].all_nodes():
            node.metadata_props[f"{_OWNER}.{index}"] = ""
    # An inlined node inherits the marks of the calls that led to it.
    inline(copy, set(names))
    Decomposer(copy, families, options).decompose()
    facts = families.facts(copy)
    search = Search(facts, options, Store(facts.opsets[""], None), CheckFailures())
    matches = find_sites(families, search)
    nodes: set[ir.Node] = set()
    for site in matches.sites:
        _add_sources(facts, site, nodes)
    marks = {mark for node in nodes for mark in node.metadata_props}
    return {name for index, name in enumerate(names) if f"{_OWNER}.{index}" in marks}, matches


def _add_sources(facts: Facts, site: Site, found: set[ir.Node]) -> None:
    """Adds to `found` a site's nodes, those that compute its constants, and Casts that it skips."""
    inputs, pending = site.operands, facts.between(site.operands, *site.outputs)
    found.update(pending)
    found.update(reader for value in site.measured for reader in facts.readers(value))
    while pending:
        reader = pending.pop()
        # Of these inputs only a type or a shape is used, which is known through a call too.
        used = {"CastLike": 1, "Shape": 0}.get(op_name(reader))
        for value in filter(None, reader.inputs[:used]):
            node = value.producer()
            is_seen_through = facts.through_casts(value) is not value
            if node and node not in found and (is_seen_through or value not in inputs):
                found.add(node)
                pending.append(node)


def warnings(model: ir.Model) -> list[str]:
    return [
        f"function '{name[1]}' has another opset than the model, so it was not searched"
        for name in local_functions(model)
        if not can_inline(model, model.functions[name])
    ]
