"""Float64 rules for linear attention, token by token."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from glufuse.check import estimates
from glufuse.check.estimates import EPSILON, Estimate, wide
from glufuse.check.reference import Attributes
from glufuse.fusion.family import ReferenceRule
from glufuse.graph.shapes.known import Array


def _gates(
    a: Attributes, x: Array, bias: Array, scale: Array, b: Array | None = None
) -> tuple[Estimate, ...]:
    decay = estimates.curve(lambda u: np.logaddexp(0, u), wide(x) + wide(bias)) * wide(scale)
    if b is None:
        return (decay,)
    return decay, estimates.curve(lambda u: 1 / (1 + np.exp(-u)), wide(b))


def _linear_attention(
    a: Attributes, q: Array, k: Array, v: Array, *optional: Any
) -> tuple[Estimate, ...]:
    past, decay, beta = (*optional, None, None, None)[:3]
    (batch, tokens, _), heads = q.shape, a["kv_num_heads"]
    key_dim, result_heads = q.shape[2] // a["q_num_heads"], max(heads, a["q_num_heads"])

    def by_head(x: Any, head_dim: int, count: int) -> Array:
        split = wide(x).value.reshape(batch, tokens, -1, head_dim)
        return np.repeat(split, count // split.shape[2], axis=2)

    scale = a.get("scale") or key_dim**-0.5
    queries = by_head(q, key_dim, result_heads).reshape(batch, tokens, heads, -1, key_dim) * scale
    keys, values = by_head(k, key_dim, heads), by_head(v, v.shape[2] // heads, heads)
    state = np.zeros((batch, heads, key_dim, values.shape[3])) + (0 if past is None else past)
    results = Estimate.exact(np.zeros((*queries.shape[:4], values.shape[3])))
    # Adding up each step's worst case would grow without bound, although the recurrence is stable.
    # So the errors add as squares, in proportion to the size of each head's state.
    variance = np.zeros((batch, heads, 1, 1))
    for token in range(tokens):
        key, update = keys[:, token, :, None], values[:, token, :, None]
        if decay is not None:
            factors = np.exp(wide(decay).value[:, token].reshape(batch, heads, -1, 1))
            state, variance = state * factors, variance * factors.max(2, keepdims=True) ** 2
        if beta is not None:
            update = wide(beta).value[:, token, :, None, None] * (update - key @ state)
        state = state + key.swapaxes(2, 3) * update
        variance = variance + EPSILON**2 * (state**2).mean((2, 3), keepdims=True)
        lengths = np.linalg.norm(queries[:, token], axis=3, keepdims=True)
        results.value[:, token] = queries[:, token] @ state
        results.noise[:, token] = lengths * np.sqrt(variance) * (1 + math.sqrt(key_dim) / 4)
    merged = results.moved(lambda x: x.reshape(batch, tokens, -1))
    noise = 2 * np.sqrt(variance) + EPSILON * np.abs(state)
    return Estimate.rounded(merged.value, merged.noise), Estimate.rounded(state, noise)


RULES: dict[str, ReferenceRule] = {
    "com.microsoft.LinearAttention": _linear_attention,
    "com.microsoft.LinearAttentionGate": _gates,
}
