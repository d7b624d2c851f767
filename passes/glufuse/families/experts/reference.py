"""Float64 rules for MoE and QMoE. They share no code with the matcher or with packing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from glufuse.check import estimates
from glufuse.check.estimates import Estimate, wide
from glufuse.check.reference import Attributes
from glufuse.families.activation import reference as activations
from glufuse.families.projection import reference as projections
from glufuse.fusion.family import ReferenceRule
from glufuse.graph.shapes.known import Array

# Multiplies rows by matrix 0 or 1 of an expert, and adds its bias.
_Layer = Callable[[int, int, Estimate], Estimate]


def _activate(a: Attributes, x: Estimate) -> Estimate:
    name, rules = a.get("activation_type", "relu"), activations.RULES
    if name == "swiglu":
        gate, value = x.moved(lambda v: v[:, ::2]), x.moved(lambda v: v[:, 1::2])
        limit = a.get("swiglu_limit", np.inf)
        settings = {**a, "limit": limit if np.isfinite(limit) else 0}
        x = rules["com.microsoft.SwiGLU"](settings, gate, value)
    elif name != "identity":
        op = {"gelu": "com.microsoft.FastGelu", "relu": "Relu", "silu": "Swish"}[name]
        x = rules[op]({}, x)
    return x


def _chosen(a: Attributes, logits: Array) -> Array:
    """Marks each token's k largest logits. Of equal ones, ONNX Runtime takes the later."""
    is_chosen = np.zeros(logits.shape, bool)
    np.put_along_axis(is_chosen, np.argsort(logits, kind="stable")[:, -a.get("k", 1) :], True, 1)
    return is_chosen


def _among(is_chosen: Array, weights: Estimate, *, normalizes: bool) -> Estimate:
    weights = weights.moved(lambda v: v * is_chosen)
    if not normalizes:
        return weights
    total = estimates.mean(weights, -1, keepdims=True) * is_chosen.shape[1]
    return (weights * estimates.apply(np.reciprocal, total)).moved(lambda v: v * is_chosen)


def _mix(a: Attributes, x: Array, weights: Estimate, layer: _Layer) -> Estimate:
    total = Estimate.exact(np.zeros(x.shape))
    for expert in range(weights.value.shape[1]):
        (tokens,) = weights.value[:, expert].nonzero()
        if len(tokens):
            result = layer(expert, 1, _activate(a, layer(expert, 0, wide(x[tokens]))))
            weight = Estimate(
                weights.value[tokens, expert, None], weights.noise[tokens, expert, None]
            )
            added = Estimate(total.value[tokens], total.noise[tokens]) + result * weight
            total.value[tokens], total.noise[tokens] = added.value, added.noise
    return total


def _moe(a: Attributes, x: Array, logits: Array, *given: Any) -> Estimate:
    tensors = (*given, None)

    def layer(expert: int, index: int, rows: Estimate) -> Estimate:
        matrix, bias = (None if t is None else t[expert] for t in tensors[2 * index :][:2])
        result: Estimate = projections.RULES["Gemm"]({"transB": 1}, rows, matrix, bias)
        return result

    normalizes = a.get("normalize_routing_weights") == 1
    weights = _among(_chosen(a, logits), estimates.softmax(wide(logits)), normalizes=normalizes)
    return _mix(a, x, weights, layer)


def _quantized_moe(a: Attributes, x: Array, logits: Array, *given: Any) -> Estimate:
    tensors: list[Any] = [*given, *[None] * 13]
    bits = a.get("expert_weight_bits", 4)

    def layer(expert: int, index: int, rows: Estimate) -> Estimate:
        codes, scales = (tensor[expert] for tensor in tensors[3 * index :][:2])
        optional = tensors[3 * index + 2], tensors[9 + index]
        bias, zeros = (None if tensor is None else tensor[expert] for tensor in optional)
        K = rows.value.shape[1]
        if zeros is not None and scales.ndim == 1 and bits == 4:  # two columns share a byte
            zeros = np.stack([zeros % 16, zeros // 16], axis=1)
        sizes = {"K": K, "N": len(codes), "bits": bits, "block_size": a.get("block_size") or K}
        product = projections.RULES["com.microsoft.MatMulNBits"]
        result: Estimate = product({**a, **sizes}, rows, codes, scales, zeros, None, bias)
        return result

    is_chosen, router_weights = _chosen(a, logits), tensors[12]
    if router_weights is None:
        weights = estimates.softmax(wide(np.where(is_chosen, logits, -np.inf)))
    else:
        normalizes = a.get("normalize_routing_weights") == 1
        weights = _among(is_chosen, wide(router_weights), normalizes=normalizes)
    return _mix(a, x, weights, layer)


RULES: dict[str, ReferenceRule] = {"com.microsoft.MoE": _moe, "com.microsoft.QMoE": _quantized_moe}
