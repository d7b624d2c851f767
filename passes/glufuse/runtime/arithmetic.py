"""How far a model's own arithmetic lets an equal model stray from it."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from glufuse import ops

_FLOAT32_TOLERANCE = 1e-4
_16_BIT_TOLERANCES = {ops.FLOAT16: 1e-2, ops.BFLOAT16: 5e-2}
_INT16_TOLERANCE = 1e-2
# A value that rounds to the next 8-bit step in one layer moves every layer after it.
INTEGER_TOLERANCE = 0.15
_DYNAMIC_QUANTIZERS = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul")


class Arithmetic(NamedTuple):
    """Tolerances, as a share of an output's largest value."""

    own: float  # by its narrowest arithmetic, whatever the type of its outputs
    added: float  # by what a fused node states, and its original does not


def arithmetic_of(model: ir.Model) -> Arithmetic:
    values = (*model.graph.inputs, *model.graph.outputs, *model.graph.initializers.values())
    found = (limit for t, limit in _16_BIT_TOLERANCES.items() if any(v.dtype == t for v in values))
    own, added = max(found, default=_FLOAT32_TOLERANCE), 0.0
    for node in model.graph.all_nodes():
        level = node.attributes.get_int("accuracy_level")
        if level == ops.INTEGER_ACCURACY_LEVEL or node.op_type in _DYNAMIC_QUANTIZERS:
            own = INTEGER_TOLERANCE
        if node.domain == ops.DOMAIN and level and "quantizes_rows" in node.attributes:
            added = INTEGER_TOLERANCE
        elif node.domain == ops.DOMAIN and "I16" in node.op_type:
            added = max(added, _INT16_TOLERANCE)
    return Arithmetic(own, added)
