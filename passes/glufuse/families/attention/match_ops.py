"""Matches the ops Attention and MultiHeadAttention.

A node with an input or attribute that the kernels do not support is refused.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping

import onnx_ir as ir

from glufuse.families.attention.dot_product import HEAD_ROLES, PAST_ROLES, Mask, MaskEncoding
from glufuse.families.attention.fallback import Causal, Guard
from glufuse.families.attention.heads import HEAD, HEAD_DIM, POSITION, Heads
from glufuse.families.attention.layout_ops import (
    Core,
    absorb_layout_ops,
    require_sizes,
)
from glufuse.families.attention.site import AttentionSite
from glufuse.graph import ops
from glufuse.graph.facts import Facts
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.shapes.known import Sizes
from glufuse.graph.shapes.symbols import ONE
from glufuse.graph.stock_nodes import read_finite, read_inputs, require_attributes, require_float

_MERGED_AXES = (0, 2, 1, 3)
# Adding a number of at most this magnitude to the lowest float32 leaves it unchanged.
MAX_CAUSAL_FILL = 1e30
_Inputs = Mapping[str, ir.Value]


def presents_of(facts: Facts, node: ir.Node, *, has_past: bool) -> tuple[ir.Value, ...]:
    if any(output.name for output in node.outputs[3:]):
        raise Refused(Code.READ_ELSEWHERE, "it also gives its scores or probabilities")
    presents = tuple(output for output in node.outputs[1:3] if output.name)
    is_needed = has_past or any(v.is_graph_output() or facts.readers(v) for v in presents)
    if is_needed and len(presents) != 2:
        raise Refused(Code.VARIANT, "it has a cache, but does not give both keys and values back")
    return presents if is_needed else ()


def _sizes(facts: Facts, value: ir.Value, role: str, ranks: Collection[int]) -> Sizes:
    sizes = facts.symbols.shape(value)
    if sizes is None or len(sizes) not in ranks:
        raise Refused(Code.SHAPE, f"its {role} is not known to have a rank that a kernel takes")
    return tuple(size.number for size in sizes)


def per_head(hidden_size: int | None, heads: int) -> int | None:
    return hidden_size // heads if hidden_size and heads > 0 and hidden_size % heads == 0 else None


def _core(facts: Facts, node: ir.Node, inputs: _Inputs, heads: int, kv_heads: int) -> Core:
    """Reads the Q, K, V and cache of an Attention or MultiHeadAttention node.

    `heads` and `kv_heads` are used only to split inputs of rank 3, whose heads are merged.
    """
    if ("past_key" in inputs) != ("past_value" in inputs):
        raise Refused(Code.MALFORMED, "it has half a cache")
    parts: dict[str, tuple[ir.Value, ir.Node] | Heads] = {}
    sizes: dict[str, Sizes] = {}
    for role in (*HEAD_ROLES, *PAST_ROLES):
        if role not in inputs:
            continue
        value = inputs[role]
        sizes[role] = _sizes(facts, value, role, (4,) if role in PAST_ROLES else (3, 4))
        parts[role] = value, node
        if len(sizes[role]) == 3:
            batch, length, hidden_size = sizes[role]
            count = heads if role == "query" else kv_heads
            sizes[role] = batch, count, length, per_head(hidden_size, count)
            parts[role] = Heads(facts.through_casts(value), _MERGED_AXES, sizes[role], True)
    repeats = per_head(sizes["query"][HEAD], sizes["key"][HEAD] or 0)
    if not repeats and any(isinstance(part, Heads) for part in parts.values()):
        raise Refused(Code.SHAPE, "its numbers of heads are not known to fit together")
    head_dim, value_head_dim = (
        sizes["key"][HEAD_DIM] or sizes["query"][HEAD_DIM],
        sizes["value"][HEAD_DIM],
    )
    require_sizes(sizes["query"][HEAD] or 1, head_dim, value_head_dim)
    result: ir.Value | Heads = node.outputs[0]
    if isinstance(parts["query"], Heads):
        result = Heads(
            node.outputs[0], _MERGED_AXES, (*sizes["query"][:HEAD_DIM], value_head_dim), True
        )
    return Core(
        parts,
        result,
        require_float(facts, inputs["query"]),
        presents=presents_of(facts, node, has_past="past_key" in inputs),
        scale=read_finite(node, "scale", 0) or (head_dim or 1) ** -0.5,
        repeats=repeats or 0,
        has_fixed_heads=bool(repeats),
    )


def _mask(facts: Facts, value: ir.Value, ranks: Collection[int], encoding: MaskEncoding) -> Mask:
    return Mask(facts.through_casts(value), _sizes(facts, value, "mask", ranks), encoding)


def _standard(facts: Facts, node: ir.Node) -> AttentionSite:
    inputs = read_inputs(node, (*HEAD_ROLES, "mask", *PAST_ROLES), HEAD_ROLES)
    fixed: dict[str, Collection[object]] = {"is_causal": (0, 1)}
    fixed |= {"left_window_size": (-1,), "right_window_size": (-1,)}
    fixed["softmax_precision"] = (0, ops.FLOAT32, facts.dtype(inputs["query"]))
    free = ("q_num_heads", "kv_num_heads", "scale", "softcap", "qk_matmul_output_mode")
    require_attributes(node, free, fixed)
    heads, kv_heads = (node.attributes.get_int(name, 0) for name in ("q_num_heads", "kv_num_heads"))
    core, softcap = _core(facts, node, inputs, heads, kv_heads), read_finite(node, "softcap", 0)
    if len({isinstance(core.inputs[role], Heads) for role in HEAD_ROLES}) > 1:
        raise Refused(Code.MALFORMED, "its queries, keys and values differ in rank")
    if facts.dtype(inputs["value"]) != core.dtype:
        raise Refused(Code.TYPE, "its values have another type than its queries")
    if softcap < 0 or node.attributes.get_float("scale", 1) <= 0:
        raise Refused(Code.VARIANT, "its scale or its cap is not positive")
    masks = {}
    if mask := inputs.get("mask"):
        dtype = facts.dtype(mask)
        if dtype not in (ir.DataType.BOOL, core.dtype):
            raise Refused(Code.TYPE, "its mask is neither boolean nor of its own type")
        encoding = MaskEncoding.LOWEST_HIDES if dtype == ops.FLOAT16 else MaskEncoding.AS_IT_IS
        role = "keep" if dtype == ir.DataType.BOOL else "mask"
        masks[role] = _mask(facts, mask, (2, 3, 4), encoding)
    causal = Causal.AFTER_PAST if node.attributes.get_int("is_causal") else Causal.NO
    core = dataclasses.replace(core, masks=masks, softcap=softcap, fill=-math.inf, causal=causal)
    return absorb_layout_ops(
        facts, dataclasses.replace(core, guard=Guard.HIDDEN_ROWS if masks else Guard.NONE)
    )


def _multi_head(facts: Facts, node: ir.Node) -> AttentionSite:
    roles = (*HEAD_ROLES, "input_bias", "padding", "bias", *PAST_ROLES)
    inputs = read_inputs(node, roles, HEAD_ROLES)
    require_attributes(
        node, ("num_heads", "scale", "mask_filter_value"), {"unidirectional": (0, 1)}
    )
    heads = node.attributes.get_int("num_heads", 0)
    core = _core(facts, node, inputs, heads, heads)
    query, key, value = (isinstance(core.inputs[role], Heads) for role in HEAD_ROLES)
    if not query or key != value or core.repeats != 1 or (not key and core.presents):
        raise Refused(Code.VARIANT, "no kernel takes this layout of its queries, keys and values")
    masks = {}
    if bias := inputs.get("bias"):
        masks["bias"] = _mask(facts, bias, (4,), MaskEncoding.AS_IT_IS)
    if padding := inputs.get("padding"):
        masks["mask"] = _mask(facts, padding, (2, 3), MaskEncoding.PADDING)
    input_bias = inputs.get("input_bias")
    core = dataclasses.replace(
        core,
        masks=masks,
        fill=read_finite(node, "mask_filter_value", -10000),
        causal=Causal.AT_THE_END if node.attributes.get_int("unidirectional") else Causal.NO,
        input_bias=input_bias and facts.through_casts(input_bias),
    )
    if core.causal and not _queries_end_with_keys(facts, inputs["query"], inputs["key"]):
        reason = "it is unidirectional, and may have other numbers of queries and new keys"
        raise Refused(Code.SHAPE, reason)
    # For a key that is both padding and later than the query, ONNX Runtime uses the lowest float
    # instead of mask_filter_value. The kernel adds the two.
    if padding and core.causal and abs(core.fill) > MAX_CAUSAL_FILL:
        raise Refused(Code.VARIANT, "it is unidirectional, with a huge mask_filter_value")
    return absorb_layout_ops(facts, core)


def _queries_end_with_keys(facts: Facts, query: ir.Value, key: ir.Value) -> bool:
    """Whether there is one query, or there are as many queries as new keys.

    In any other case, versions of ONNX Runtime differ on which keys a query sees.
    """
    queries, keys = ((facts.symbols.shape(value) or ())[POSITION] for value in (query, key))
    return queries in (keys, ONE)


READERS: dict[str, Callable[[Facts, ir.Node], AttentionSite]] = {
    "Attention": _standard,
    f"{ops.MICROSOFT}.MultiHeadAttention": _multi_head,
}
