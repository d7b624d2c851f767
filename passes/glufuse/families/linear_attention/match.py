"""Matches LinearAttention, with a LinearAttentionGate that only it reads."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from glufuse.families.linear_attention.site import GATE_ROLES, ROLES, Recurrence, Sizes
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.stock_nodes import (
    last_size,
    read_finite,
    read_inputs,
    require_attributes,
    require_distinct,
    require_float,
)

OP = f"{ops.MICROSOFT}.LinearAttention"
# The gates that each rule reads.
_RULES = {"linear": (), "gated": ("decay",), "delta": ("beta",), "gated_delta": ("decay", "beta")}
# The check holds a few states of this many values.
_MAX_STATE_SIZE = 1 << 22


def read_recurrence(facts: Facts, node: ir.Node) -> Recurrence:
    free = ("q_num_heads", "kv_num_heads", "scale", "chunk_size")
    require_attributes(node, free, {"update_rule": _RULES, "state_window": (0,)})
    rule = node.attributes.get_string("update_rule", "gated_delta")
    roles = [*ROLES[:4], *(role if role in _RULES[rule] else None for role in ROLES[4:])]
    given = read_inputs(node, roles, (*ROLES[:3], *_RULES[rule]))
    inputs = {role: facts.through_casts(value) for role, value in given.items()}
    if len(node.outputs) != 2 or not node.outputs[1].name:
        raise Refused(Code.VARIANT, "it does not give its state back")
    require_distinct(inputs.values())
    dtype, sizes = require_float(facts, inputs["query"]), _read_sizes(facts, node, inputs)
    site = Recurrence(
        inputs, tuple(node.outputs), dtype, sizes, rule, read_finite(node, "scale", 0)
    )
    return _with_gates(facts, site)


def _read_sizes(facts: Facts, node: ir.Node, inputs: dict[str, ir.Value]) -> Sizes:
    query_heads, heads = (node.attributes.get_int(f"{x}_num_heads", 0) for x in ("q", "kv"))
    widths = {role: last_size(facts, value) or 0 for role, value in inputs.items()}
    query, key, value = (widths[role] for role in ROLES[:3])
    if not (query and key and value):
        raise Refused(Code.SHAPE, "its head_dim is not known")
    fits = min(query_heads, heads) > 0 and query % query_heads == 0 and value % heads == 0
    key_dim = query // query_heads if fits else 0
    if (
        not fits
        or max(query_heads, heads) % min(query_heads, heads)
        or key % key_dim
        or heads % (key // key_dim)
    ):
        raise Refused(Code.MALFORMED, "its heads do not fit together")
    if max(query, value) * max(key_dim, value // heads) > _MAX_STATE_SIZE:
        raise Refused(Code.SHAPE, "its heads are too many or too deep to be checked")
    decays, betas = (widths.get(role) or heads for role in ("decay", "beta"))
    if decays not in (heads, heads * key_dim) or betas not in (1, heads):
        raise Refused(Code.MALFORMED, "its gates do not fit its heads")
    return Sizes(query_heads, key // key_dim, heads, key_dim, value // heads, decays, betas)


def _with_gates(facts: Facts, site: Recurrence) -> Recurrence:
    gates = tuple(site.inputs[role] for role in ("decay", "beta") if role in site.inputs)
    node = gates[0].producer() if "decay" in site.inputs else None
    if (
        node is None
        or op_name(node) != f"{OP}Gate"
        or tuple(node.outputs) != gates
        or node.attributes
    ):
        return site
    roles = ("decay", *GATE_ROLES, "beta")[: 2 + len(gates)]
    try:
        given = {
            role: facts.through_casts(x) for role, x in read_inputs(node, roles, roles).items()
        }
    except Refused:
        return site
    extended = dataclasses.replace(site, inputs={**site.inputs, **given})
    fits = all(facts.shape(given[role]) == (site.sizes.decays,) for role in GATE_ROLES)
    is_distinct = len(set(extended.operands)) == len(extended.operands)
    return extended if fits and is_distinct and facts.is_exclusive(extended) else site
