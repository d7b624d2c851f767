"""Matches MoE and QMoE. A node with an input or attribute that the kernel lacks is refused."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping

import onnx_ir as ir

from glufuse import library
from glufuse.families.experts.plan import MAX_EXPERTS
from glufuse.families.experts.site import UNGATED, Experts
from glufuse.families.experts.stack import FloatStack, QuantizedStack, Stack
from glufuse.fusion.options import Options
from glufuse.graph import ops
from glufuse.graph.facts import Facts
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.stock_nodes import (
    read_finite,
    read_inputs,
    require_attributes,
    require_distinct,
    require_float,
)
from glufuse.session_options import Effect
from glufuse.weights.codes import BYTE, require_block_size
from glufuse.weights.sharing import held_twice
from glufuse.weights.stored import Weight, read_weight

_OPERANDS = ("x", "router_logits", "router_weights")
# None stands for the inputs of a third matrix.
_ROLES: dict[str, tuple[str | None, ...]] = {
    "MoE": (*_OPERANDS[:2], "weights_0", "bias_0", "weights_1", "bias_1"),
    "QMoE": (
        *(*_OPERANDS[:2], "weights_0", "scales_0", "bias_0", "weights_1", "scales_1", "bias_1"),
        *(None, None, None, "zero_points_0", "zero_points_1", None, "router_weights"),
    ),
}
ROOTS = [f"{ops.MICROSOFT}.{name}" for name in _ROLES]
_SWIGLU = "swiglu"


def read_experts(options: Options, facts: Facts, node: ir.Node) -> Experts:
    is_quantized, attributes = node.op_type == "QMoE", node.attributes
    needed = ["x", "router_logits", "weights_0", "weights_1"]
    if is_quantized:
        needed += ["scales_0", "scales_1"]
    inputs = read_inputs(node, _ROLES[node.op_type], needed)
    activation = attributes.get_string("activation_type", "relu")
    _require_attributes(node, is_gated=activation == _SWIGLU)
    weights = {role: read_weight(facts, x) for role, x in inputs.items() if role not in _OPERANDS}
    stacks = _read_stacks(node, weights, is_gated=activation == _SWIGLU)
    operands = {role: facts.through_casts(inputs[role]) for role in _OPERANDS if role in inputs}
    experts, k = stacks[0].experts, attributes.get_int("k", 1)
    if not 0 < k <= experts <= MAX_EXPERTS:
        raise Refused(Code.MALFORMED, f"it chooses {k} of {experts} experts")
    require_distinct(operands.values())
    if not options.everywhere and held_twice(
        facts, stacks, _twins(facts, node, weights["weights_0"])
    ):
        raise Refused(
            Code.HELD_TWICE, "its weights are read elsewhere, so they would be held twice"
        )
    site = Experts(
        inputs=operands,
        result=node.outputs[0],
        dtype=require_float(facts, inputs["x"]),
        stacks=stacks,
        biases=(weights.get("bias_0"), weights.get("bias_1")),
        experts=experts,
        k=k,
        normalizes=attributes.get_int("normalize_routing_weights", 0),
        activation_type=activation,
        swiglu=_read_swiglu(node) if activation == _SWIGLU else {},
    )
    return _with_accuracy(site, node, options)


def _twins(facts: Facts, node: ir.Node, weights: Weight) -> set[ir.Node]:
    """Returns the node, and others like it on the same experts, which share its packed copy."""
    return {
        node,
        *(other for other in facts.readers(weights.source) if other.op_type == node.op_type),
    }


def _require_attributes(node: ir.Node, *, is_gated: bool) -> None:
    free = ["k", "activation_alpha", "activation_beta", "swiglu_limit"]
    fixed: dict[str, Collection[object]] = {
        "activation_type": (*UNGATED, _SWIGLU),
        "normalize_routing_weights": (0, 1),
        "swiglu_fusion": (int(is_gated),),
        "swiglu_limit_after_activation": (0,),
        "use_sparse_mixer": (0,),
    }
    if node.op_type == "QMoE":
        bits = node.attributes.get_int("expert_weight_bits", 4)
        free += ["block_size", "accuracy_level"]
        fixed |= {f"fc{number}_expert_weight_bits": (bits,) for number in (1, 2, 3)}
        fixed |= {
            "expert_weight_bits": (4, 8),
            "quant_type": ("int",),
            "weights_prepacked": (-1, 0),
        }
    require_attributes(node, free, fixed)
    if is_gated and "swiglu_fusion" not in node.attributes:
        raise Refused(Code.VARIANT, "its gates and values are not interleaved")


def _read_swiglu(node: ir.Node) -> dict[str, float]:
    swiglu = {
        "activation_alpha": read_finite(node, "activation_alpha", 1),
        "activation_beta": read_finite(node, "activation_beta", 0),
    }
    limit = node.attributes.get_float("swiglu_limit", math.inf)
    if not limit > 0:
        raise Refused(Code.VARIANT, "its swiglu_limit is not positive")
    return swiglu if limit == math.inf else {**swiglu, "swiglu_limit": limit}


def _read_stacks(
    node: ir.Node, weights: Mapping[str, Weight], *, is_gated: bool
) -> tuple[Stack, Stack]:
    up, down = weights["weights_0"].shape, weights["weights_1"].shape
    step = 2 if is_gated else 1
    if len(up) != 3 or len(down) != 3 or 0 in (*up, *down) or up[1] % step:
        raise Refused(Code.SHAPE, "its weights are not one matrix for each expert")
    if ("zero_points_0" in weights) != ("zero_points_1" in weights):
        raise Refused(Code.FORMAT, "only one of its matrices has zero points")
    width, hidden = down[1], up[1] // step
    return (
        _read_stack(node, weights, 0, width, range(0, step * hidden, step)),
        _read_stack(node, weights, 1, hidden, range(width)),
    )


def _read_stack(
    node: ir.Node, weights: Mapping[str, Weight], index: int, K: int, columns: range
) -> Stack:
    suffix = f"_{index}"
    own = {role.removesuffix(suffix): x for role, x in weights.items() if role.endswith(suffix)}
    N = columns.stop
    both = weights["weights_0"].shape[0], N
    # A size that does not divide evenly becomes a fraction, which no shape equals.
    shapes: dict[str, tuple[float, ...]] = {"weights": (*both, K), "bias": both}
    stack: Stack = FloatStack(K, N, columns, own["weights"])
    if node.op_type == "QMoE":
        bits = node.attributes.get_int("expert_weight_bits", 4)
        block_size = node.attributes.get_int("block_size", 0)
        shapes |= {"weights": (*both, K * bits / 8), "scales": both}
        shapes["zero_points"] = both[0], N * bits / 8
        if block_size:
            require_block_size(block_size)
            shapes["scales"] = (*both, K / block_size)
            shapes["zero_points"] = (*both, math.ceil(K / block_size * bits / 8))
        stack = QuantizedStack(
            K, N, columns, own["weights"], own["scales"], own.get("zero_points"), bits, block_size
        )
    for role, weight in own.items():
        is_integer = role == "zero_points" or (role == "weights" and node.op_type == "QMoE")
        if weight.dtype not in ([BYTE] if is_integer else ops.FLOAT_TYPES):
            raise Refused(Code.FORMAT, f"its {role} are {ops.type_name(weight.dtype)}")
        if weight.shape != shapes[role] or weight.transposed:
            raise Refused(
                Code.SHAPE, f"the shape of '{weight.source.name}' does not fit its experts"
            )
    return stack


def _with_accuracy(site: Experts, node: ir.Node, options: Options) -> Experts:
    """Rounds the rows to 8 bits where the installed ONNX Runtime does, or the options ask for it.

    Since QMoE has had an accuracy level, it rounds for blocks of 8-bit weights at every level. It
    never does for weights that are quantized by column.
    """
    up, down = site.stacks
    if not isinstance(up, QuantizedStack) or not isinstance(down, QuantizedStack):
        return site
    level, has_levels = ops.INTEGER_ACCURACY_LEVEL, "QMoE" in library.ops_with("accuracy_level")
    is_stated = node.attributes.get_int("accuracy_level") == level
    stock_rounds = has_levels and up.block_size > 0 and (is_stated or up.bits == 8)
    if Effect.FLOAT_ACTIVATIONS in options.effects or not (stock_rounds or options.accuracy_level):
        return site
    return dataclasses.replace(
        site,
        stacks=(
            dataclasses.replace(up, accuracy_level=level),
            dataclasses.replace(down, accuracy_level=level),
        ),
        states_level=has_levels and (is_stated or not stock_rounds),
        rounds_more=not stock_rounds,
    )
