"""The fallback function of Attention, in standard ops."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.families.attention.heads import DEPTH, HEAD, POSITION
from glufuse.fusion.site import Inputs
from glufuse.graph import ops
from glufuse.graph.body import Body, Reference


class Causal(enum.IntEnum):
    """Where the first query stands among the keys. None sees a later one."""

    NO = 0
    AFTER_PAST = 1  # but a lone query after a past sees every key, as in ONNX Runtime
    AT_THE_END = 2  # and the lowest float is added to the later keys' scores, not minus infinity


class Guard(enum.IntEnum):
    """Which rows of probabilities become zeros."""

    NONE = 0
    NAN_ROWS = 1
    HIDDEN_ROWS = 2  # in which the masks add the lowest float, or less, to every score


@dataclass(frozen=True)
class Steps:
    """Which steps a body has. Their numbers come from the node's attributes."""

    merged: Collection[str]  # the roles, and "output", that have their heads in one axis
    transposed: Collection[str]  # and those whose axes are in another order
    masks: Collection[str]
    is_half: bool  # its cache is float16
    is_capped: bool
    stretches_keys: bool
    repeats: int
    causal: Causal
    guard: Guard


def record(op: Body, inputs: Inputs, steps: Steps) -> list[ir.Value]:
    query, fresh, value = (_heads(op, inputs, role, steps) for role in ("query", "key", "value"))
    key, presents = fresh, []
    if "past_key" in inputs:
        for role, new in (("past_key", fresh), ("past_value", value)):
            stored = op.Cast(new, to=int(ops.FLOAT16)) if steps.is_half else new
            presents.append(op.Concat(inputs[role], stored, axis=POSITION))
        key, value = map(op.widen, presents) if steps.is_half else presents
    if steps.stretches_keys:
        key = _stretch(op, key, value, POSITION)
    turned = _transposed(op, _repeat(op, key, query, steps.repeats), "swapped")
    scores = op.Mul(op.MatMul(query, turned), op.parameter("scale"))
    scores = _hide_later_keys(op, _mask(op, scores, inputs, steps), fresh, steps.causal)
    weights = _softmax(op, scores, inputs, fresh, steps)
    if steps.stretches_keys:
        value = _stretch(op, value, weights, DEPTH)
    result = op.MatMul(weights, _repeat(op, value, query, steps.repeats))
    if "output" in steps.transposed:
        result = _transposed(op, result, "output")
    if "output" in steps.merged:
        result = op.Reshape(result, op.parameter("output_shape"))
    return [result, *presents]


def _heads(op: Body, inputs: Inputs, role: str, steps: Steps) -> ir.Value:
    """An input as [batch, head, position, head_dim]."""
    x = inputs[role]
    if role in steps.merged:
        x = op.Reshape(x, op.parameter(f"{role}_shape"))
    return _transposed(op, x, role) if role in steps.transposed else x


def _transposed(op: Body, x: ir.Value, role: str) -> ir.Value:
    return op.Transpose(x, perm=Reference(f"{role}_axes", ir.AttributeType.INTS))


def _stretch(op: Body, x: ir.Value, like: ir.Value, axis: int) -> ir.Value:
    """Copies a lone position as often as `like` is long."""
    return op.Expand(x, op.Concat(op.entry(op.Shape(like), axis), op.integers([1]), axis=0))


def _repeat(op: Body, x: ir.Value, query: ir.Value, repeats: int) -> ir.Value:
    """Repeats each head, for 0 as often as the queries need."""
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
        scores = op.Add(scores, inputs["bias"])
    if "keep" in steps.masks:
        hidden = op.parameter("fill")
        # The standard op adds its boolean mask, so that a hidden score that is NaN stays NaN.
        if steps.guard == Guard.HIDDEN_ROWS:
            hidden = op.Add(scores, hidden)
        scores = op.Where(inputs["keep"], scores, hidden)
    return op.Add(scores, inputs["mask"]) if "mask" in steps.masks else scores


def _hide_later_keys(op: Body, scores: ir.Value, fresh: ir.Value, causal: Causal) -> ir.Value:
    if causal == Causal.NO:
        return scores
    keys, queries = _size(op, scores, DEPTH), _size(op, scores, POSITION)
    if causal == Causal.AT_THE_END:
        is_later = _is_later(op, scores, op.Sub(keys, queries))
        return op.Add(scores, op.Where(is_later, op.number(-ops.FLOAT32_MAX), op.number(0)))
    past = op.Sub(keys, _size(op, fresh, POSITION))
    sees_all = op.And(op.Equal(queries, op.integers(1)), op.Greater(past, op.integers(0)))
    first = op.Where(sees_all, keys, past)
    return op.Where(_is_later(op, scores, first), op.number(-math.inf), scores)


def _size(op: Body, x: ir.Value, axis: int) -> ir.Value:
    return op.Gather(op.Shape(x), op.integers(axis))


def _is_later(op: Body, scores: ir.Value, first: ir.Value) -> ir.Value:
    """For each query and key, if the first query stands at this position."""
    zero, one, keys = op.integers(0), op.integers(1), _size(op, scores, DEPTH)
    positions = op.Add(op.Range(zero, _size(op, scores, POSITION), one), first)
    return op.Greater(op.Range(zero, keys, one), op.along("Unsqueeze", positions, [1]))


def _softmax(op: Body, scores: ir.Value, inputs: Inputs, fresh: ir.Value, steps: Steps) -> ir.Value:
    weights = op.Softmax(scores, axis=-1)
    if steps.guard == Guard.NONE:
        return weights
    if steps.guard == Guard.NAN_ROWS:
        return op.Where(op.IsNaN(weights), op.number(0), weights)
    above_lowest = op.number(np.nextafter(np.float32(-ops.FLOAT32_MAX), np.float32(0)))
    sizes = op.Gather(op.Shape(scores), op.integers([POSITION, DEPTH]))
    added = op.Where(inputs["keep"], op.Expand(inputs["mask"], sizes), op.parameter("fill"))
    added = _hide_later_keys(op, added, fresh, steps.causal)
    is_hidden = op.Less(op.along("ReduceMax", added, [-1]), above_lowest)
    return op.Where(is_hidden, op.number(0), weights)
