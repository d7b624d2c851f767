"""Reads the inputs and attributes of a stock node, and refuses any that a matcher does not know."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.facts import Facts
from glufuse.graph.refusals import Code, Refused


def read_inputs(
    node: ir.Node, roles: Sequence[str | None], needed: Collection[str]
) -> dict[str, ir.Value]:
    """Returns the node's inputs by role. An input whose role is None or missing is refused."""
    inputs = {}
    for index, value in enumerate(node.inputs):
        role = roles[index] if index < len(roles) else None
        if value is not None and role is not None:
            inputs[role] = value
        elif value is not None:
            raise Refused(Code.VARIANT, f"no kernel takes input {index} of {node.op_type}")
    if missing := [role for role in needed if role not in inputs]:
        raise Refused(Code.VARIANT, f"no kernel takes a {node.op_type} without {missing[0]}")
    return inputs


def require_distinct(values: Collection[ir.Value]) -> None:
    """The check draws one array for each tensor, and that would not suit two roles."""
    if len(set(values)) < len(values):
        raise Refused(Code.VARIANT, "it reads one tensor in two roles")


def require_attributes(
    node: ir.Node, free: Collection[str], fixed: Mapping[str, Collection[object]]
) -> None:
    """Refuses any attribute but the `free` ones, and those with one of their `fixed` values."""
    for name, attribute in node.attributes.items():
        if name not in free and attribute.value not in fixed.get(name, ()):
            raise Refused(Code.VARIANT, f"no kernel takes this value of {node.op_type}'s {name}")


def read_finite(node: ir.Node, name: str, default: float) -> float:
    value = float(node.attributes.get_float(name, default))
    if not math.isfinite(value):
        raise Refused(Code.MALFORMED, f"its {name} is not finite")
    return value


def require_float(facts: Facts, value: ir.Value) -> ir.DataType:
    """Returns a value's type, which must be float32 or float16."""
    dtype = facts.dtype(value)
    if dtype is None:
        raise Refused(Code.TYPE, "its type is unknown")
    if dtype not in (ops.FLOAT32, ops.FLOAT16):
        raise Refused(Code.TYPE, f"no kernel takes it in {ops.type_name(dtype)}")
    return dtype


def last_size(facts: Facts, value: ir.Value) -> int | None:
    return (facts.shape(value) or (None,))[-1]
