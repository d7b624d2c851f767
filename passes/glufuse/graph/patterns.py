"""Small patterns of nodes that several matchers read."""

from __future__ import annotations

import math

import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, operands, optional

# A value is followed through at most this many Casts that change nothing.
_MAX_COPIES = 12


def next_reader(facts: Facts, value: ir.Value) -> ir.Node | None:
    """The one node that reads a value, past any no-op Casts."""
    for _ in range(_MAX_COPIES):
        reader = facts.sole_reader(value)
        if reader is None or len(reader.outputs) != 1:
            return None
        if facts.through_casts(reader.outputs[0]) is not facts.through_casts(value):
            return reader
        value = reader.outputs[0]
    return None


def other_operand(facts: Facts, node: ir.Node, value: ir.Value) -> ir.Value:
    first, second = map(facts.through_casts, operands(node, 2))
    return second if first is value else first


def clamp(facts: Facts, value: ir.Value) -> tuple[ir.Value, float, float]:
    """Reads a value as min(max(x, low), high), and returns x, low and high.

    A value that comes from no Clip, Min or Max is returned itself, with infinite limits. A Clip
    that lacks a limit stops at its type's largest number, given here as float32's.
    """
    node, unclamped = value.producer(), (value, -math.inf, math.inf)
    if node is not None and op_name(node) == "Clip":
        limits = (optional(node, 1), -ops.FLOAT32_MAX), (optional(node, 2), ops.FLOAT32_MAX)
        low, high = (facts.scalar(limit) if limit else default for limit, default in limits)
        known = low is not None and high is not None and low <= high
        return (operands(node, 1)[0], low or 0.0, high or 0.0) if known else unclamped
    if node is not None and op_name(node) in ("Max", "Min") and len(node.inputs) == 2:
        a, b = operands(node, 2)
        for x, other in ((a, b), (b, a)):
            if (limit := facts.scalar(other)) is not None and not math.isnan(limit):
                return (x, limit, math.inf) if node.op_type == "Max" else (x, -math.inf, limit)
    return unclamped
