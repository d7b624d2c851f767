"""Records the fallback function of Attention in standard ops."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.families.attention.heads import HEAD, HEAD_DIM, POSITION
from glufuse.fusion.site import Inputs
from glufuse.graph import ops
from glufuse.graph.body import Body, Reference


class Causal(enum.IntEnum):
    """How a causal mask aligns the queries with the keys. No query sees a later key."""

    NO = 0
    # The first query is at the first new key. As in ONNX Runtime, a single query after a past
    # sees every key.
    AFTER_PAST = 1
    # The last query is at the last key. Later keys get the lowest float added to their scores,
    # not minus infinity.
    AT_THE_END = 2


class Guard(enum.IntEnum):
    """Which weights of the softmax are replaced with zeros."""

    NONE = 0
    NAN_ROWS = 1
    HIDDEN_ROWS = 2  # rows where the masks add the lowest float, or less, to every score
    HIDDEN_KEYS = 3  # the keys that the boolean mask hides


@dataclass(frozen=True)
class Steps:
    """Selects the steps of a function body. Their parameters come from the node's attributes."""

    merged: Collection[str]  # the input roles, or "output", whose heads and head_dim are one axis
    transposed: Collection[str]  # the input roles, or "output", that need a Transpose
    masks: Collection[str]
    is_half: bool  # whether the KV cache is float16
    is_capped: bool
    scales_bias: bool
    expands_keys: bool
    repeats: int
    causal: Causal
    guard: Guard


def record(op: Body, inputs: Inputs, steps: Steps) -> list[ir.Value]:
    query, new_key, value = (_heads(op, inputs, role, steps) for role in ("query", "key", "value"))
    key, presents = new_key, []
    if "past_key" in inputs:
        for role, new in (("past_key", new_key), ("past_value", value)):
            stored = op.Cast(new, to=int(ops.FLOAT16)) if steps.is_half else new
            presents.append(op.Concat(inputs[role], stored, axis=POSITION))
        key, value = map(op.widen, presents) if steps.is_half else presents
    if steps.expands_keys:
        key = _expand_positions(op, key, value, POSITION)
    key_t = _transposed(op, _repeat(op, key, query, steps.repeats), "swapped")
    scores = op.Mul(op.MatMul(query, key_t), op.parameter("scale"))
    scores = _hide_later_keys(op, _mask(op, scores, inputs, steps), new_key, steps.causal)
    weights = _softmax(op, scores, inputs, new_key, steps)
    if steps.expands_keys:
        value = _expand_positions(op, value, weights, HEAD_DIM)
    result = op.MatMul(weights, _repeat(op, value, query, steps.repeats))
    if "output" in steps.transposed:
        result = _transposed(op, result, "output")
    if "output" in steps.merged:
        result = op.Reshape(result, op.parameter("output_shape"))
    return [result, *presents]


def _heads(op: Body, inputs: Inputs, role: str, steps: Steps) -> ir.Value:
    """Returns an input as [batch, head, position, head_dim]."""
    x = inputs[role]
    if role in steps.merged:
        x = op.Reshape(x, op.parameter(f"{role}_shape"))
    return _transposed(op, x, role) if role in steps.transposed else x


def _transposed(op: Body, x: ir.Value, role: str) -> ir.Value:
    return op.Transpose(x, perm=Reference(f"{role}_axes", ir.AttributeType.INTS))


def _expand_positions(op: Body, x: ir.Value, like: ir.Value, axis: int) -> ir.Value:
    """Broadcasts the position axis of x to the size that `like` has along `axis`."""
    return op.Expand(x, op.Concat(op.entry(op.Shape(like), axis), op.integers([1]), axis=0))


def _repeat(op: Body, x: ir.Value, query: ir.Value, repeats: int) -> ir.Value:
    """Repeats each KV head `repeats` times. With 0, it repeats them to match the query heads."""
    if repeats == 1:
        return x
    sizes = op.parameter("repeated_sizes")
    if repeats == 0:
        bounds = op.integers([HEAD]), op.integers([POSITION])
        count = op.Div(*(op.Slice(op.Shape(heads), *bounds) for heads in (query, x)))
        batch = op.Slice(sizes, op.integers([0]), bounds[0])
        sizes = op.Concat(batch, count, op.integers([1, 1]), axis=0)
    copies = op.Expand(op.along("Unsqueeze", x, [HEAD]), sizes)
    return op.reshape_to(copies, op.Mul(op.Shape(x), sizes))


def _mask(op: Body, scores: ir.Value, inputs: Inputs, steps: Steps) -> ir.Value:
    if steps.is_capped:
        cap = op.parameter("softcap")
        scores = op.Mul(op.Tanh(op.Div(scores, cap)), cap)
    if "bias" in steps.masks:
        bias = inputs["bias"]
        scores = op.Add(
            scores, op.Mul(bias, op.parameter("bias_scale")) if steps.scales_bias else bias
        )
    if "keep" in steps.masks:
        hidden = op.parameter("fill")
        # ONNX's Attention adds its boolean mask to the scores, so a masked NaN stays NaN.
        if steps.guard == Guard.HIDDEN_ROWS:
            hidden = op.Add(scores, hidden)
        scores = op.Where(inputs["keep"], scores, hidden)
    return op.Add(scores, inputs["mask"]) if "mask" in steps.masks else scores


def _hide_later_keys(op: Body, scores: ir.Value, new_key: ir.Value, causal: Causal) -> ir.Value:
    if causal == Causal.NO:
        return scores
    keys, queries = _size(op, scores, HEAD_DIM), _size(op, scores, POSITION)
    if causal == Causal.AT_THE_END:
        is_later = _is_later(op, scores, op.Sub(keys, queries))
        return op.Add(scores, op.Where(is_later, op.number(-ops.FLOAT32_MAX), op.number(0)))
    past = op.Sub(keys, _size(op, new_key, POSITION))
    sees_all = op.And(op.Equal(queries, op.integers(1)), op.Greater(past, op.integers(0)))
    first = op.Where(sees_all, keys, past)
    return op.Where(_is_later(op, scores, first), op.number(-math.inf), scores)


def _size(op: Body, x: ir.Value, axis: int) -> ir.Value:
    return op.Gather(op.Shape(x), op.integers(axis))


def _is_later(op: Body, scores: ir.Value, first: ir.Value) -> ir.Value:
    """Returns a [queries, keys] mask of the keys after each query. Query 0 is at `first`."""
    zero, one, keys = op.integers(0), op.integers(1), _size(op, scores, HEAD_DIM)
    positions = op.Add(op.Range(zero, _size(op, scores, POSITION), one), first)
    return op.Greater(op.Range(zero, keys, one), op.along("Unsqueeze", positions, [1]))


def _softmax(
    op: Body, scores: ir.Value, inputs: Inputs, new_key: ir.Value, steps: Steps
) -> ir.Value:
    weights = op.Softmax(scores, axis=-1)
    if steps.guard == Guard.NONE:
        return weights
    if steps.guard == Guard.NAN_ROWS:
        return op.Where(op.IsNaN(weights), op.number(0), weights)
    if steps.guard == Guard.HIDDEN_KEYS:
        return op.Where(inputs["keep"], weights, op.number(0))
    above_lowest = op.number(np.nextafter(np.float32(-ops.FLOAT32_MAX), np.float32(0)))
    sizes = op.Gather(op.Shape(scores), op.integers([POSITION, HEAD_DIM]))
    added = op.Where(inputs["keep"], op.Expand(inputs["mask"], sizes), op.parameter("fill"))
    added = _hide_later_keys(op, added, new_key, steps.causal)
    is_hidden = op.Less(op.along("ReduceMax", added, [-1]), above_lowest)
    return op.Where(is_hidden, op.number(0), weights)
