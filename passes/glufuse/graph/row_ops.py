"""The ops of ONNX and ONNX Runtime that treat each row alone.

A row is the values along a tensor's last axis. Such an op computes each row of its results from the
same row of some inputs, which broadcast against each other, and reads its other inputs whole.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, optional

ELEMENTWISE = ops.UNARY_OPS | ops.ARITHMETIC_OPS
ELEMENTWISE |= {"And", "Cast", "Equal", "Greater", "Less", "Max", "Min", "Not", "Or", "Pow", "Sum"}
ELEMENTWISE |= {"Ceil", "Floor", "GreaterOrEqual", "LessOrEqual", "Round", "Sign"}
ELEMENTWISE |= {"Where", f"{ops.MICROSOFT}.BiasGelu", f"{ops.MICROSOFT}.FastGelu"}
_NORMALIZATIONS = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}
_NORMALIZATIONS |= {"LpNormalization"}
_REDUCTIONS = {"ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum"}
_FIXED_INPUTS = {
    "CastLike": (0,),
    f"{ops.MICROSOFT}.MatMulBnb4": (0,),
    f"{ops.MICROSOFT}.MatMulNBits": (0,),
    f"{ops.MICROSOFT}.MatMulNBitsMlp": (0, 1),
    f"{ops.MICROSOFT}.SkipLayerNormalization": (0, 1),
    f"{ops.MICROSOFT}.SkipSimplifiedLayerNormalization": (0, 1),
}
_TRANSPOSES_OF_ROWS = ("transA", "transBatchA", "transBatchB")
_FIRST_OPSET_WITH_SOFTMAX_ON_THE_LAST_AXIS = 13


def row_inputs(facts: Facts, node: ir.Node) -> Sequence[int]:
    """Returns the indices of the inputs that hold a node's rows, or none if it may mix rows."""
    name, attributes = op_name(node), node.attributes
    if name in _FIXED_INPUTS:
        return _FIXED_INPUTS[name]
    if name in ELEMENTWISE:
        return range(len(node.inputs))
    if name in ("Gemm", "MatMul", f"{ops.MICROSOFT}.FusedMatMul"):
        matrix = optional(node, 1)
        if matrix is None or len(facts.shape(matrix) or ()) != 2:
            return ()
        return () if any(attributes.get_int(flag) for flag in _TRANSPOSES_OF_ROWS) else (0, 2)
    if name in _NORMALIZATIONS and is_last_axis(facts, node, attributes.get_int("axis", -1)):
        return range(len(node.inputs))
    if name == "Dropout":  # without its input `training_mode` it only copies
        return () if optional(node, 2) else (0,)
    if name in ("LogSoftmax", "Softmax"):
        default = -1 if facts.opsets[""] >= _FIRST_OPSET_WITH_SOFTMAX_ON_THE_LAST_AXIS else 1
        return (0,) if is_last_axis(facts, node, attributes.get_int("axis", default)) else ()
    if name == "Split":
        return (0,) if is_last_axis(facts, node, attributes.get_int("axis", 0)) else ()
    if name in _REDUCTIONS and attributes.get_int("keepdims", 1) != 0:
        given = optional(node, 1)
        axes = (facts.integers(given) if given else attributes.get_ints("axes")) or ()
        return (0,) if len(axes) == 1 and is_last_axis(facts, node, axes[0]) else ()
    return ()


def is_last_axis(facts: Facts, node: ir.Node, axis: int) -> bool:
    """Whether `axis` is proved to be the last axis of the node's first input."""
    x = optional(node, 0)
    sizes = facts.shape(x) if x else None
    return axis == -1 or (sizes is not None and axis == len(sizes) - 1)
