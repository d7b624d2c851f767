"""The function of Attention and CachedAttention, in standard ops."""

from __future__ import annotations

import enum
import math

import numpy as np
import onnx_ir as ir

from glufuse import ops
from glufuse.body import Body, Reference
from glufuse.families.heads import DEPTH, HEAD, POSITION
from glufuse.families.site import Inputs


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


def record(op: Body, inputs: Inputs, *, is_half: bool) -> list[ir.Value]:
    query, fresh, value = (
        _ordered(op, op.Reshape(inputs[role], op.parameter(f"{role}_shape")), role)
        for role in ("query", "key", "value")
    )
    key, presents = fresh, []
    if "past_key" in inputs:
        for role, new in (("past_key", fresh), ("past_value", value)):
            stored = op.Cast(new, to=int(ops.FLOAT16)) if is_half else new
            presents.append(op.Concat(inputs[role], stored, axis=POSITION))
        key, value = map(op.widen, presents) if is_half else presents
    key = _repeat(op, _stretch(op, key, value, POSITION), query)
    turned = op.Transpose(key, perm=Reference("swapped_axes", ir.AttributeType.INTS))
    scores = op.Mul(op.MatMul(query, turned), op.parameter("scale"))
    weights = _soften(op, _mask(op, scores, inputs, fresh), inputs, fresh)
    value = _repeat(op, _stretch(op, value, weights, DEPTH), query)
    result = _ordered(op, op.MatMul(weights, value), "output")
    return [op.Reshape(result, op.parameter("output_shape")), *presents]


def _ordered(op: Body, x: ir.Value, role: str) -> ir.Value:
    return op.Transpose(x, perm=Reference(f"{role}_axes", ir.AttributeType.INTS))


def _stretch(op: Body, x: ir.Value, like: ir.Value, axis: int) -> ir.Value:
    """Copy a lone position as often as `like` is long."""

    def stretch(op: Body) -> ir.Value:
        return op.Expand(x, op.Concat(op.entry(op.Shape(like), axis), op.integers([1]), axis=0))

    return op.when("stretches_keys", 1, stretch, x)


def _repeat(op: Body, x: ir.Value, query: ir.Value) -> ir.Value:
    def repeat(op: Body, sizes: ir.Value) -> ir.Value:
        copies = op.Expand(op.along("Unsqueeze", x, [HEAD]), sizes)
        return op.reshape_to(copies, op.Mul(op.Shape(x), sizes))

    def as_stated(op: Body) -> ir.Value:
        return repeat(op, op.parameter("repeated_sizes"))

    def as_needed(op: Body) -> ir.Value:
        bounds = op.integers([HEAD]), op.integers([POSITION])
        count = op.Div(*(op.Slice(op.Shape(heads), *bounds) for heads in (query, x)))
        batch = op.Slice(op.parameter("repeated_sizes"), op.integers([0]), bounds[0])
        return repeat(op, op.Concat(batch, count, op.integers([1, 1]), axis=0))

    return op.when("repeating", 0, as_needed, op.when("repeating", 2, as_stated, x))


def _mask(op: Body, scores: ir.Value, inputs: Inputs, fresh: ir.Value) -> ir.Value:
    def cap(op: Body) -> ir.Value:
        return op.Mul(op.Tanh(op.Div(scores, op.parameter("softcap"))), op.parameter("softcap"))

    def select(op: Body) -> ir.Value:
        # The standard op adds its boolean mask, so that a hidden score that is NaN stays NaN.
        fill = op.parameter("fill")
        hidden = op.when("guard", Guard.HIDDEN_ROWS, lambda op: op.Add(biased, fill), fill)
        return op.Where(inputs["keep"], biased, hidden)

    def at_the_end(op: Body) -> ir.Value:
        first = op.Sub(_size(op, masked, DEPTH), _size(op, masked, POSITION))
        is_later = _is_later(op, masked, first)
        return op.Add(masked, op.Where(is_later, op.number(-ops.FLOAT32_MAX), op.number(0)))

    biased = op.Add(op.when("is_capped", 1, cap, scores), inputs["bias"])
    masked = op.Add(op.when("has_keep", 1, select, biased), inputs["mask"])
    result = _hide_later_keys(op, masked, fresh)
    return op.when("causal", Causal.AT_THE_END, at_the_end, result)


def _hide_later_keys(op: Body, scores: ir.Value, fresh: ir.Value) -> ir.Value:
    def after_past(op: Body) -> ir.Value:
        keys = _size(op, scores, DEPTH)
        past = op.Sub(keys, _size(op, fresh, POSITION))
        is_lone = op.Equal(_size(op, scores, POSITION), op.integers(1))
        first = op.Where(op.And(is_lone, op.Greater(past, op.integers(0))), keys, past)
        return op.Where(_is_later(op, scores, first), op.number(-math.inf), scores)

    return op.when("causal", Causal.AFTER_PAST, after_past, scores)


def _size(op: Body, x: ir.Value, axis: int) -> ir.Value:
    return op.Gather(op.Shape(x), op.integers(axis))


def _is_later(op: Body, scores: ir.Value, first: ir.Value) -> ir.Value:
    """For each query and key, if the first query stands at this position."""
    zero, one, keys = op.integers(0), op.integers(1), _size(op, scores, DEPTH)
    positions = op.Add(op.Range(zero, _size(op, scores, POSITION), one), first)
    return op.Greater(op.Range(zero, keys, one), op.along("Unsqueeze", positions, [1]))


def _soften(op: Body, scores: ir.Value, inputs: Inputs, fresh: ir.Value) -> ir.Value:
    def without_nan(op: Body) -> ir.Value:
        return op.Where(op.IsNaN(weights), op.number(0), weights)

    def without_hidden(op: Body) -> ir.Value:
        above_lowest = op.number(np.nextafter(np.float32(-ops.FLOAT32_MAX), np.float32(0)))
        sizes = op.Gather(op.Shape(scores), op.integers([POSITION, DEPTH]))
        added = op.Where(inputs["keep"], op.Expand(inputs["mask"], sizes), op.parameter("fill"))
        added = _hide_later_keys(op, added, fresh)
        is_hidden = op.Less(op.along("ReduceMax", added, [-1]), above_lowest)
        return op.Where(is_hidden, op.number(0), weights)

    weights = op.Softmax(scores, axis=-1)
    result = op.when("guard", Guard.NAN_ROWS, without_nan, weights)
    return op.when("guard", Guard.HIDDEN_ROWS, without_hidden, result)
