"""Helps the float64 check to draw small and fair samples for activations."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from glufuse.check import standard_ops
from glufuse.families.activation import reference, table
from glufuse.fusion.probe import Constant, Probe
from glufuse.fusion.site import NodeSpec
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import CASTS, Facts
from glufuse.graph.shapes.known import Array

# These are GELU's constants. Exporters may write one as its reciprocal, or times a power of two.
_GELU_CONSTANTS = (
    math.sqrt(2),
    table.GELU_SCALE,
    table.GELU_CUBIC,
    table.GELU_SCALE * table.GELU_CUBIC,
)
_MAX_DERIVING_NODES = 32
# An op that changes its input's shape cannot derive a GLU's value from its gate.
_DERIVING_OPS = {*standard_ops.ARITHMETIC, *reference.RULES, *CASTS} - {"com.microsoft.SwiGLU"}
_MAX_PACKED_AXIS = 4096
# An index this close to the start, middle or end of an axis keeps that distance when the axis is
# shortened.
_MAX_KEPT_DISTANCE = 256


class Shortened(NamedTuple):
    size: int
    spec: NodeSpec
    probe: Probe


def shorten_axis(size: int, spec: NodeSpec, probe: Probe) -> Shortened | None:
    """Shortens a packed GLU's long axis, in both the original nodes and the fused node.

    Returns None if the axis is short already, or if a Gather takes the halves. Such an axis is no
    longer than the indices that the model file holds.
    """
    if size <= _MAX_PACKED_AXIS or any(step.op == "Gather" for step in probe.steps):
        return None
    short = _MAX_PACKED_AXIS // 2 + size % 4

    def move(index: int) -> int:
        distance, sign = abs(index), -1 if index < 0 else 1
        for old, new in ((0, 0), (size // 2, short // 2), (size, short)):
            if abs(distance - old) <= _MAX_KEPT_DISTANCE:
                return sign * (new + distance - old)
        return index if distance > size else sign * short // 4

    def move_all(array: Array) -> Array:
        if array.dtype.kind != "i":
            return array
        return np.array(list(map(move, array.ravel().tolist())), array.dtype).reshape(array.shape)

    def moved(constant: Constant) -> Constant:
        return Constant(
            constant.source, (constant.identity, size), lambda: move_all(constant.read())
        )

    steps = []
    for step in probe.steps:
        pairs = []
        for key, value in step.attributes:
            pairs.append((key, tuple(map(move, value)) if key == "split" else value))
        steps.append(dataclasses.replace(step, attributes=tuple(pairs)))
    probe = dataclasses.replace(
        probe, constants=tuple(map(moved, probe.constants)), steps=tuple(steps)
    )
    attributes = dict(spec.attributes)
    for name in ("gate_slice", "value_slice"):
        attributes[name] = move_all(np.asarray(attributes[name]))
    return Shortened(short, dataclasses.replace(spec, attributes=attributes), probe)


def value_follows_gate(facts: Facts, gate: ir.Value, value: ir.Value) -> bool:
    """Whether a GLU's value is computed from its gate alone, as in a squared ReLU.

    The activation may pass through such a value, so the check cannot draw it independently.
    """
    if value is gate:
        return False
    pending, reaches_gate = [value], False
    for _ in range(_MAX_DERIVING_NODES):
        if not pending:
            return reaches_gate
        value = pending.pop()
        node = value.producer()
        if value is gate:
            reaches_gate = True
        elif facts.scalar(value) is None:
            if node is None or op_name(node) not in _DERIVING_OPS:
                return False
            if facts.dtype(value) not in ops.FLOAT_TYPES:
                return False
            pending += facts.data_inputs(node)
    return False


def gelu_constants(
    facts: Facts, nodes: Iterable[ir.Node], dtype: ir.DataType
) -> dict[ir.Value, float]:
    """Returns the exact value of each scalar that these nodes of a GELU multiply or divide by."""
    exact = {}
    for node in nodes:
        if node.op_type in ("Mul", "Div"):
            for value in facts.data_inputs(node):
                if (number := facts.scalar(value)) is not None:
                    exact[value] = _unrounded(number, dtype)
    return exact


def _unrounded(number: float, dtype: ir.DataType) -> float:
    """Returns the GELU constant that a 16-bit model has rounded to `number`, or else `number`.

    In bfloat16 that rounding moves the result as much as the erf and tanh forms of GELU differ.
    """
    if dtype.itemsize != 2 or not 0 < abs(number) < math.inf:
        return number
    candidates = []
    for constant in _GELU_CONSTANTS:
        for exact in (constant, 1 / constant):
            exponent = round(math.log2(abs(number) / exact))
            candidates.append(math.copysign(exact * 2.0**exponent, number))
    nearest = min(candidates, key=lambda candidate: abs(candidate - number))
    return nearest if abs(nearest - number) <= ops.epsilon(dtype) * abs(number) else number
