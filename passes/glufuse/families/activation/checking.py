"""What the check has to know about activations, to draw fair and small samples."""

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

# Up to powers of two and reciprocals, which exporters move in and out of them.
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
# On a shortened axis, an index keeps its distance from the start, middle or end, up to this.
_REACH = 256


class Shortened(NamedTuple):
    size: int
    spec: NodeSpec
    probe: Probe


def shorten_axis(size: int, spec: NodeSpec, probe: Probe) -> Shortened | None:
    """Moves the halves of a long axis onto a short one, in the original and in the fused node.

    A Gather stays as it is, since it is no longer than the indices that the file holds.
    """
    if size <= _MAX_PACKED_AXIS or any(step.op == "Gather" for step in probe.steps):
        return None
    short = _MAX_PACKED_AXIS // 2 + size % 4

    def move(index: int) -> int:
        distance, sign = abs(index), -1 if index < 0 else 1
        for old, new in ((0, 0), (size // 2, short // 2), (size, short)):
            if abs(distance - old) <= _REACH:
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
        pairs = [(k, tuple(map(move, v)) if k == "split" else v) for k, v in step.attributes]
        steps.append(dataclasses.replace(step, attributes=tuple(pairs)))
    probe = dataclasses.replace(
        probe, constants=tuple(map(moved, probe.constants)), steps=tuple(steps)
    )
    attributes = dict(spec.attributes)
    for name in ("gate_slice", "value_slice"):
        attributes[name] = move_all(np.asarray(attributes[name]))
    return Shortened(short, dataclasses.replace(spec, attributes=attributes), probe)


def value_follows_gate(facts: Facts, gate: ir.Value, value: ir.Value) -> bool:
    """As in a squared ReLU. The activation may pass through such a value, so it is not free."""
    pending, reaches_gate = [] if value is gate else [value], False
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
    """The exact value of each scalar that these nodes of a GELU multiply or divide by."""
    exact = {}
    for node in nodes:
        if node.op_type in ("Mul", "Div"):
            for value in facts.data_inputs(node):
                if (number := facts.scalar(value)) is not None:
                    exact[value] = _unrounded(number, dtype)
    return exact


def _unrounded(number: float, dtype: ir.DataType) -> float:
    """GELU's own constant, if `number` is one that a 16-bit model has rounded.

    In bfloat16 that rounding moves the result as far as erf's GELU lies from tanh's.
    """
    if dtype.itemsize != 2 or not 0 < abs(number) < math.inf:
        return number
    candidates = []
    for exact in (x for constant in _GELU_CONSTANTS for x in (constant, 1 / constant)):
        candidates.append(
            math.copysign(exact * 2.0 ** round(math.log2(abs(number) / exact)), number)
        )
    nearest = min(candidates, key=lambda candidate: abs(candidate - number))
    return nearest if abs(nearest - number) <= ops.epsilon(dtype) * abs(number) else number
