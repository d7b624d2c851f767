"""Decomposes the ops that are a whole group normalization into the spelling that is matched."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from glufuse.families.convolution import layouts
from glufuse.fusion.family import Decomposition
from glufuse.fusion.options import Options
from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.facts import Facts, optional

# Before it, GroupNormalization has a scale and a bias for each group.
_FIRST_OPSET_WITH_CHANNEL_SCALES = 21
_MICROSOFT_ATTRIBUTES = {"activation", "channels_last", "epsilon", "groups"}


def _length(facts: Facts, x: ir.Value, vectors: list[ir.Value | None]) -> int:
    """Returns the length that the vectors share, or 0 if a kernel would not take them and x."""
    shapes = {vector and facts.shape(vector) for vector in vectors}
    shape = shapes.pop() if len(shapes) == 1 else None
    is_float = facts.dtype(x) in (ops.FLOAT32, ops.FLOAT16)
    return (shape[0] or 0) if is_float and shape and len(shape) == 1 else 0


def _normalize(
    op: Body, node: ir.Node, x: ir.Value, groups: int, scale: ir.Value, bias: ir.Value
) -> ir.Value:
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    grouped = op.Reshape(x, op.integers([0, groups, -1]))
    return op.Reshape(op.InstanceNormalization(grouped, scale, bias, epsilon=epsilon), op.Shape(x))


def _with_channel_scales(
    facts: Facts, op: Body, node: ir.Node, x: ir.Value, groups: int, channels: int
) -> ir.Value:
    source, *vectors = filter(None, node.inputs[:3])
    dtype, rank = facts.dtype(source) or ops.FLOAT32, len(facts.shape(source) or ())
    one, zero = (op.Constant(value=ir.tensor(np.full(groups, n, dtype.numpy()))) for n in (1, 0))
    scale, bias = (_column(op, vector, dtype, channels, rank) for vector in vectors)
    return op.Add(op.Mul(_normalize(op, node, x, groups, one, zero), scale), bias)


def _column(op: Body, vector: ir.Value, dtype: ir.DataType, channels: int, rank: int) -> ir.Value:
    return op.Reshape(op.Cast(vector, to=int(dtype)), op.integers([channels] + [1] * (rank - 2)))


def _standard(
    facts: Facts, options: Options, op: Body, node: ir.Node
) -> dict[int, ir.Value] | None:
    x, scale, bias = (optional(node, index) for index in range(3))
    groups = node.attributes.get_int("num_groups", 0)
    if not x or not scale or not bias or len(facts.shape(x) or ()) not in layouts.RANKS:
        return None
    length = _length(facts, x, [scale, bias])
    if groups <= 0 or not length or length % groups:
        return None
    if facts.opsets[""] >= _FIRST_OPSET_WITH_CHANNEL_SCALES:
        return {0: _with_channel_scales(facts, op, node, x, groups, length)}
    return {0: _normalize(op, node, x, groups, scale, bias)} if length == groups else None


def _microsoft(
    facts: Facts, options: Options, op: Body, node: ir.Node
) -> dict[int, ir.Value] | None:
    """Decomposes GroupNorm and SkipGroupNorm, for which ONNX Runtime has no CPU kernel."""
    x, gamma, beta, skip, bias = (optional(node, index) for index in range(5))
    attributes, rank = node.attributes, layouts.IMAGE_RANK
    groups, activation = attributes.get_int("groups", 0), attributes.get_int("activation", -1)
    if not x or len(facts.shape(x) or ()) != rank or attributes.keys() - _MICROSOFT_ATTRIBUTES:
        return None
    channels = _length(facts, x, [gamma, beta, bias or beta])
    is_last = attributes.get_int("channels_last", 1) != 0
    skip_rank = len(facts.shape(skip) or ()) if skip else None
    if groups <= 0 or not channels or channels % groups or activation not in (0, 1):
        return None
    # A skip is defined only channels-last.
    if skip_rank not in (None, 2, rank) or (skip and not is_last):
        return None

    def to_first(image: ir.Value) -> ir.Value:
        return op.Transpose(image, perm=layouts.to_first(rank)) if is_last else image

    def back(image: ir.Value) -> ir.Value:
        return op.Transpose(image, perm=layouts.to_last(rank)) if is_last else image

    total = x
    if skip:
        total = op.Add(total, op.along("Unsqueeze", skip, [1, 2]) if skip_rank == 2 else skip)
    if bias:
        total = op.Add(total, bias)
    result = _with_channel_scales(facts, op, node, to_first(total), groups, channels)
    results = {0: back(op.Mul(result, op.Sigmoid(result)) if activation else result)}
    return results | {1: total} if skip else results


COMPOUND_OPS: dict[str, Decomposition] = {
    "GroupNormalization": _standard,
    f"{ops.MICROSOFT}.GroupNorm": _microsoft,
    f"{ops.MICROSOFT}.SkipGroupNorm": _microsoft,
}
