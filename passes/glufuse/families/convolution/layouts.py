"""The NCHW and NHWC layouts, and the nodes that work in either."""

from __future__ import annotations

import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, optional

Axes = tuple[int, ...]
# The `perm` of a Transpose to channels-last (NHWC), and of one to channels-first (NCHW).
TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
RANK = 4

POINTWISE = ops.UNARY_OPS | ops.ARITHMETIC_OPS | {f"{ops.DOMAIN}.Swish"}
RESIZE_SCALES, SLICE_AXES = 2, 3  # input indices


def images_of(facts: Facts, node: ir.Node) -> list[ir.Value]:
    """Returns a node's image inputs if it can work in either layout, and otherwise []."""
    name, inputs = op_name(node), [value for value in node.inputs if value]
    if name in POINTWISE:
        return [value for value in inputs if not _is_number(facts, value)]
    if name in ("Concat", "Split"):
        is_valid = -RANK <= node.attributes.get_int("axis", 0) < RANK
        return inputs[: len(inputs) if name == "Concat" else 1] if is_valid else []
    if name == "Slice" and (given := optional(node, SLICE_AXES)):
        axes = facts.integers(given)
        return inputs[:1] if axes and all(-RANK <= axis < RANK for axis in axes) else []
    return inputs[:1] if nearest_scales(facts, node) else []


def _is_number(facts: Facts, value: ir.Value) -> bool:
    array = facts.constant(value)
    return array is not None and array.size == 1 and array.ndim <= RANK


def nearest_scales(facts: Facts, node: ir.Node) -> list[float] | None:
    """Returns the four scales of a nearest-neighbour Resize, if they are constant."""
    if op_name(node) != "Resize" or node.attributes.get_string("mode", "nearest") != "nearest":
        return None
    crops = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
    given = optional(node, RESIZE_SCALES)
    scales = None if given is None else facts.constant(given)
    if crops or "axes" in node.attributes or scales is None or scales.shape != (RANK,):
        return None
    return [float(scale) for scale in scales]
