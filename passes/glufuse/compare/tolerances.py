"""How far the outputs of two equivalent models may differ, given the arithmetic that they use."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from glufuse.families import FAMILIES
from glufuse.fusion import records
from glufuse.fusion.op_info import INT8_TOLERANCE
from glufuse.graph import ops

_FLOAT32_TOLERANCE = 1e-4
_16_BIT_TOLERANCES = {ops.FLOAT16: 1e-2, ops.BFLOAT16: 5e-2}


class Arithmetic(NamedTuple):
    """Tolerances, as a share of an output's largest value."""

    own: float  # for the model's narrowest arithmetic, whatever the type of its outputs
    added: float  # for rounding that glufuse has added, or that only a fused node states
    is_16_bit: bool


def arithmetic_of(model: ir.Model) -> Arithmetic:
    values = (*model.graph.inputs, *model.graph.outputs, *model.graph.initializers.values())
    own, added = _FLOAT32_TOLERANCE, 0.0
    for dtype, tolerance in _16_BIT_TOLERANCES.items():
        if any(value.dtype == dtype for value in values):
            own = max(own, tolerance)
    is_16_bit = own > _FLOAT32_TOLERANCE
    if records.ROUNDED_ACTIVATIONS in records.changes(model):
        added = INT8_TOLERANCE
    for node in model.graph.all_nodes():
        level = node.attributes.get_int("accuracy_level")
        if level == ops.INTEGER_ACCURACY_LEVEL or node.op_type in ops.DYNAMIC_QUANTIZERS:
            own = INT8_TOLERANCE
        if info := FAMILIES.info(node):
            added = max(added, info.tolerance(node))
    return Arithmetic(own, added, is_16_bit)
