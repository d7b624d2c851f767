"""Matches GroupQueryAttention, with the normalizations of its queries' and keys' heads."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from glufuse.families.attention.group_query import (
    MAX_NORMALIZED_HEAD_DIM,
    NORM_ROLES,
    STOCK_ROLES,
    GroupQuery,
    HeadNorm,
)
from glufuse.families.attention.layout_ops import require_sizes
from glufuse.families.attention.match_ops import per_head, presents_of
from glufuse.families.projection import match_norm
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, optional
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.stock_nodes import (
    last_size,
    read_finite,
    read_inputs,
    require_attributes,
    require_float,
)
from glufuse.weights.stored import read_weight

OP = f"{ops.MICROSOFT}.GroupQueryAttention"
_INTEGERS = {"num_heads": 0, "kv_num_heads": 0, "local_window_size": -1, "rotary_interleaved": 0}
_EPSILONS = ("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
_DEFAULT_EPSILON = 1e-6


def read_group_query(facts: Facts, node: ir.Node) -> GroupQuery:
    if any(optional(node, index) for index in (12, 13)):
        raise Refused(Code.FORMAT, "its KV cache is quantized")
    given = read_inputs(node, (*STOCK_ROLES, None, None, *NORM_ROLES), ("query", *STOCK_ROLES[3:7]))
    inputs = {role: facts.through_casts(value) for role, value in given.items()}
    integers = _read_integers(node, inputs)
    dtype = require_float(facts, inputs["past_key"])
    if facts.dtype(inputs["query"]) not in (dtype, None):
        raise Refused(Code.TYPE, "its cache has another type than its queries")
    head_dim = _head_dim(facts, inputs, integers["num_heads"], integers["kv_num_heads"])
    norm_weights = [inputs.pop(role) for role in NORM_ROLES if role in inputs]
    floats = {name: read_finite(node, name, 0) for name in ("scale", "softcap")}
    presents = presents_of(facts, node, has_past=True)
    site = GroupQuery(inputs, node.outputs[0], presents, dtype, head_dim, integers, floats)
    if norm_weights:
        return _with_norm_inputs(facts, site, node, norm_weights)
    return _with_norm_nodes(facts, site)


def _read_integers(node: ir.Node, inputs: Mapping[str, ir.Value]) -> dict[str, int]:
    fixed: dict[str, Collection[object]] = {"smooth_softmax": (-1, 0, 1), "causal": (1,)}
    fixed |= {"sliding_window_cache": (0, 1), "qk_output": (0,), "kv_cache_bit_width": (0,)}
    fixed |= dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",))
    require_attributes(node, (*_INTEGERS, "scale", "softcap", "do_rotary", *_EPSILONS), fixed)
    integers = {name: node.attributes.get_int(name, value) for name, value in _INTEGERS.items()}
    for flag in ("smooth_softmax", "sliding_window_cache"):
        integers[flag] = int(node.attributes.get_int(flag) == 1)
    heads, kv_heads = integers["num_heads"], integers["kv_num_heads"]
    window, interleaved = integers["local_window_size"], integers["rotary_interleaved"]
    is_valid = 0 < kv_heads <= heads and heads % kv_heads == 0 and interleaved in (0, 1)
    if not is_valid or ("key" in inputs) != ("value" in inputs):
        raise Refused(Code.MALFORMED, "its heads do not fit together")
    tables = sum(role in inputs for role in ("cos_cache", "sin_cache"))
    if tables != 2 * node.attributes.get_int("do_rotary", 0):
        raise Refused(Code.VARIANT, "its rotary tables do not go with its do_rotary")
    if not (window == -1 or 0 < window < 1 << 31):
        raise Refused(Code.VARIANT, f"versions of ONNX Runtime differ on a window of {window}")
    if integers["sliding_window_cache"] and window < 0:
        raise Refused(Code.MALFORMED, "it has a sliding cache, but no window")
    return integers


def _head_dim(facts: Facts, inputs: Mapping[str, ir.Value], heads: int, kv_heads: int) -> int:
    counts = {"query": heads if "key" in inputs else heads + 2 * kv_heads}
    counts |= {"key": kv_heads, "value": kv_heads, "past_key": 1}
    sizes = (
        per_head(last_size(facts, inputs[role]), n) for role, n in counts.items() if role in inputs
    )
    head_dim = next(filter(None, sizes), None)
    require_sizes(heads, head_dim)
    return head_dim or 0


def _with_norm_inputs(
    facts: Facts, site: GroupQuery, node: ir.Node, values: list[ir.Value]
) -> GroupQuery:
    weights = [read_weight(facts, value) for value in values]
    if [weight.shape for weight in weights] != [(site.head_dim,)] * 2:
        raise Refused(Code.MALFORMED, "it lacks a norm's weights for its queries or its keys")
    if site.has_16_bit_cache or site.head_dim > MAX_NORMALIZED_HEAD_DIM:
        raise Refused(Code.VARIANT, "no kernel normalizes heads of this type or depth")
    shared = read_finite(node, _EPSILONS[0], _DEFAULT_EPSILON)
    norms = []
    for weight, name in zip(weights, _EPSILONS[1:], strict=True):
        norms.append(HeadNorm(weight.read().astype(np.float32), read_finite(node, name, shared)))
    return dataclasses.replace(site, norms=tuple(norms), original_runs=False)


def _with_norm_nodes(facts: Facts, site: GroupQuery) -> GroupQuery:
    """Takes in an RMS normalization between two Reshapes, if both queries and keys have one."""
    if (
        "key" not in site.inputs
        or site.dtype != ops.FLOAT32
        or site.head_dim > MAX_NORMALIZED_HEAD_DIM
    ):
        return site
    inputs, norms = dict(site.inputs), []
    targets: dict[ir.Node, tuple[int, ...]] = {}
    for role, heads in (("query", "num_heads"), ("key", "kv_num_heads")):
        merge, by_head = _reshaped(facts, inputs[role])
        found = match_norm.ending_in(facts, by_head, site.head_dim) if merge else None
        split, source = _reshaped(facts, found.input) if found else (None, by_head)
        sizes, width = facts.symbols.shape(source), site.integers[heads] * site.head_dim
        if not (merge and found and split and sizes) or len(sizes) != 3 or sizes[2].number != width:
            return site
        if list(sizes) != list(facts.symbols.shape(inputs[role]) or ()):
            return site
        inputs[role] = source
        norms.append(HeadNorm(found.weights, found.epsilon))
        rank = len(facts.shape(by_head) or ())
        targets |= {split: (0, *[1] * (rank - 3), -1, site.head_dim), merge: (0, -1, width)}
    extended = dataclasses.replace(site, inputs=inputs, norms=tuple(norms), targets=targets)
    is_distinct = len(set(inputs.values())) == len(set(site.inputs.values()))
    return extended if is_distinct and facts.is_exclusive(extended) else site


def _reshaped(facts: Facts, value: ir.Value) -> tuple[ir.Node | None, ir.Value]:
    """Returns the Reshape that gives a value and that node's input, or None and the value."""
    node = value.producer()
    source = optional(node, 0) if node and op_name(node) == "Reshape" else None
    if source is None or len(facts.shape(value) or ()) < 3:
        return None, value
    return node, facts.through_casts(source)
