"""Folds the nodes that only scale and shift each channel by constants."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, operands
from glufuse.graph.patterns import next_reader, other_operand
from glufuse.graph.refusals import Refused
from glufuse.graph.shapes.known import Array
from glufuse.weights.stored import read_weight

_MAX_FOLDS = 4
# A folded scale must lie between this and its reciprocal. The scaled weights then neither overflow
# nor underflow where the scaled sums would not.
_MAX_SCALE = 2.0**30


class Affine(NamedTuple):
    """result = x * scales + shifts, along the channels of an image x."""

    scales: Array
    shifts: Array
    result: ir.Value


def fold(facts: Facts, start: Affine, rank: int, stops: Container[ir.Value]) -> Affine:
    """Extends `start` by the nodes after its result, up to one of the `stops`."""
    found = start
    for _ in range(_MAX_FOLDS):
        node = None if found.result in stops else next_reader(facts, found.result)
        step = node and _read(facts, node, found, rank)
        if not step:
            break
        with np.errstate(all="ignore"):
            scales, shifts = step.scales * found.scales, found.shifts * step.scales + step.shifts
        sizes = np.abs(scales)
        is_in_range = (sizes == 0) | ((sizes > 1 / _MAX_SCALE) & (sizes < _MAX_SCALE))
        if not is_in_range.all() or not (np.abs(shifts) < ops.FLOAT32_MAX).all():
            break
        found = Affine(scales, shifts, step.result)
    return found


def channel_vector(facts: Facts, value: ir.Value, channels: int, rank: int) -> Array | None:
    """Returns a stored operand in float64, if it broadcasts as one number for each channel."""
    try:
        weight = read_weight(facts, value)
    except Refused:
        return None
    shape = (1,) * (rank - len(weight.shape)) + weight.shape
    if shape not in ((1, channels, *[1] * (rank - 2)), (1,) * rank):
        return None
    return np.asarray(np.ones(channels) * weight.read().ravel())


def _read(facts: Facts, node: ir.Node, before: Affine, rank: int) -> Affine | None:
    ones, result = np.ones(len(before.scales)), node.outputs[0]
    try:
        if op_name(node) in ("Add", "Mul"):
            other = other_operand(facts, node, before.result)
            if (values := channel_vector(facts, other, len(ones), rank)) is None:
                return None
            is_sum = node.op_type == "Add"
            return Affine(ones, values, result) if is_sum else Affine(values, 0 * ones, result)
        if op_name(node) != "BatchNormalization" or node.attributes.get_int("training_mode"):
            return None
        weights = [read_weight(facts, value) for value in operands(node, 5)[1:]]
    except Refused:
        return None
    if any(weight.shape != ones.shape for weight in weights):
        return None
    scale, shift, mean, variance = (ones * weight.read() for weight in weights)
    with np.errstate(all="ignore"):
        scale /= np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return Affine(scale, shift - mean * scale, result)
