"""Finds the images that ONNX Runtime holds in its blocked layout, which a custom node breaks."""

from __future__ import annotations

from collections.abc import Container

import onnx_ir as ir

from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts

# ONNX Runtime's blocked (NCHWc) layout starts at a 2-D convolution or pool, and is carried on
# through the ops in _KEEPS_LAYOUT.
_STARTS_LAYOUT = {"AveragePool", "Conv", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"}
_STARTS_LAYOUT |= {"com.microsoft.FusedConv"}
_KEEPS_LAYOUT = {"Add", "BatchNormalization", "Cast", "Clip", "Concat", "Div", "Erf", "HardSigmoid"}
_KEEPS_LAYOUT |= {"HardSwish", "Identity", "LeakyRelu", "Mul", "Pad", "Relu", "Resize", "Sigmoid"}
_KEEPS_LAYOUT |= {"Gelu", "Sum", "Swish", "Tanh", "Upsample"}
_KEEPS_LAYOUT |= {"com.microsoft.Gelu", "com.microsoft.QuickGelu"}


def blocked_values(facts: Facts, fused: Container[ir.Node]) -> set[ir.Value]:
    """The values that ONNX Runtime may hold in its blocked channel layout."""
    blocked: set[ir.Value] = set()
    for node in facts.nodes:
        name = "" if node in fused else op_name(node)
        if name in _STARTS_LAYOUT:
            ranks = (len(hint.dims) for v in node.inputs[:2] if v and (hint := facts.hint(v)))
            if next(ranks, 4) == 4:
                blocked.update(node.outputs)
        elif name in _KEEPS_LAYOUT and not blocked.isdisjoint(node.inputs):
            blocked.update(node.outputs)
    return blocked
