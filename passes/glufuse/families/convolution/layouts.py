"""The channels-first and channels-last layouts, and the nodes that work in either.

An image has the axes NCHW or NHWC. A sequence is an image with one axis less: NCL or NLC.
"""

from __future__ import annotations

import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, optional

Axes = tuple[int, ...]
SEQUENCE_RANK, IMAGE_RANK = RANKS = (3, 4)

SWISH = f"{ops.DOMAIN}.Swish"
REORDER_OP = "Reorder"
TRANSPOSES = ("Transpose", f"{ops.DOMAIN}.{REORDER_OP}")
POINTWISE = ops.UNARY_OPS | ops.ARITHMETIC_OPS | {"PRelu", SWISH}
RESIZE_SCALES, SLICE_AXES = 2, 3  # input indices


def to_last(rank: int) -> Axes:
    """Returns the `perm` of a Transpose to channels-last."""
    return (0, *range(2, rank), 1)


def to_first(rank: int) -> Axes:
    return (0, rank - 1, *range(1, rank - 1))


def is_transpose(node: ir.Node | None, axes: Axes) -> bool:
    return node is not None and moved_channels(node) == axes


def moved_channels(node: ir.Node) -> Axes | None:
    """Returns the `perm` of a Transpose or a Reorder, if it changes one layout into the other."""
    if op_name(node) not in TRANSPOSES or not len(node.inputs) == len(node.outputs) == 1:
        return None
    perm = tuple(node.attributes.get_ints("perm", ()))
    rank = len(perm)
    return perm if rank in RANKS and perm in (to_last(rank), to_first(rank)) else None


def images_of(facts: Facts, node: ir.Node, rank: int) -> list[ir.Value]:
    """Returns a node's image inputs if it can work in either layout, and otherwise []."""
    name, inputs = op_name(node), [value for value in node.inputs if value]
    if name == "Clip":  # its limits must stay scalars
        return inputs[:1]
    if name in POINTWISE:
        return [value for value in inputs if not is_number(facts, value, rank)]
    if name in ("Concat", "Split"):
        is_valid = -rank <= node.attributes.get_int("axis", 0) < rank
        return inputs[: len(inputs) if name == "Concat" else 1] if is_valid else []
    if name == "Slice" and (given := optional(node, SLICE_AXES)):
        axes = facts.integers(given)
        return inputs[:1] if axes and all(-rank <= axis < rank for axis in axes) else []
    return inputs[:1] if len(nearest_scales(facts, node) or ()) == rank else []


def is_number(facts: Facts, value: ir.Value, rank: int) -> bool:
    array = facts.constant(value)
    return array is not None and array.size == 1 and array.ndim <= rank


def is_free_to_move(facts: Facts, node: ir.Node, value: ir.Value, axes: Axes) -> bool:
    return op_name(node) in POINTWISE and keeps_order(facts, value, axes)


def keeps_order(facts: Facts, value: ir.Value, axes: Axes) -> bool:
    """Whether a Transpose by `axes` would leave the value's elements in their order.

    That holds for a mask of one channel, and for one number for each channel.
    """
    sizes = facts.shape(value)
    if sizes is None or len(sizes) > len(axes):
        return False
    padded = [1] * (len(axes) - len(sizes)) + list(sizes)
    long_axes = [axis for axis in axes if padded[axis] != 1]
    return long_axes == sorted(long_axes)


def resize_scales(facts: Facts, node: ir.Node) -> list[float] | None:
    """Returns a Resize's scale for each axis, if those are constant."""
    crops = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
    given = optional(node, RESIZE_SCALES)
    scales = None if given is None else facts.constant(given)
    if crops or "axes" in node.attributes or scales is None or scales.ndim != 1 or not scales.size:
        return None
    return [float(scale) for scale in scales]


def nearest_scales(facts: Facts, node: ir.Node) -> list[float] | None:
    if op_name(node) != "Resize" or node.attributes.get_string("mode", "nearest") != "nearest":
        return None
    return resize_scales(facts, node)


def channels_of(facts: Facts, value: ir.Value, rank: int) -> int | None:
    """Returns the number of channels of a channels-first image of this rank, if it is proved."""
    sizes = facts.shape(value)
    return sizes[1] if sizes and len(sizes) == rank else None
