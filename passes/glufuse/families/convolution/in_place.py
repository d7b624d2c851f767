"""Lets a convolution write its result over its residual, which saves memory traffic.

ONNX Runtime allows that only if the model declares the same shape for both. So their dynamic sizes
get names here, where the windows between the two prove that they are equal.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from glufuse.families.convolution import conv, group_norm
from glufuse.families.convolution.nodes import BIAS, FIRST_IMAGE, RESIDUAL, is_in_region
from glufuse.families.convolution.site import Padding, Window
from glufuse.graph.facts import Facts
from glufuse.graph.shapes.known import declared_dims


class _Size(NamedTuple):
    """It is (n + offset) // divisor, where n is the size of `source` along the same axis."""

    source: ir.Value
    offset: int = 0
    divisor: int = 1

    def after(self, window: Window, axis: int) -> _Size:
        stride, pads = window.strides[axis], window.pads[axis :: len(window.strides)]
        added = stride - 1 if window.padding else stride + sum(pads) - window.spans[axis]
        return _Size(self.source, self.offset + added * self.divisor, self.divisor * stride)


class _Sizes:
    """The batch and the sides of each channels-last image."""

    def __init__(self) -> None:
        self._found: dict[ir.Value, Sequence[_Size]] = {}

    def of(self, image: ir.Value, rank: int) -> Sequence[_Size]:
        return self._found.get(image, [_Size(image)] * (rank - 1))

    def follow_norm(self, node: ir.Node) -> None:
        if node.inputs[0] in self._found:
            self._found[node.outputs[0]] = self._found[node.inputs[0]]

    def follow_convolution(self, node: ir.Node, rank: int) -> None:
        """A gate or a residual of other sizes may broadcast the result, so that proves nothing."""
        stated, image, residual = node.attributes, node.inputs[FIRST_IMAGE], node.inputs[RESIDUAL]
        if not image or not residual or stated.get_int("is_gated"):
            return
        if stated.get_int("upsampling_0") != 1:
            return
        lists = ("kernel_shape", "strides", "dilations", "pads")
        kernel, strides, dilations, pads = (tuple(stated.get_ints(name, ())) for name in lists)
        window = Window(kernel, strides, dilations, pads, Padding(stated.get_int("padding", 0)))
        batch, *sides = self.of(image, rank)
        sizes = [batch, *(side.after(window, axis) for axis, side in enumerate(sides))]
        if not stated.get_int("adds_residual") or sizes == self.of(residual, rank):
            self._found[node.outputs[0]] = sizes


def declare_residuals(facts: Facts, original: Collection[ir.Node]) -> None:
    """Declares shapes around the convolutions that are not among the `original` nodes."""
    sizes, numbers, prefix = _Sizes(), dict[tuple[int, _Size], int](), _prefix(facts)
    for node in facts.nodes:
        if node in original or not is_in_region(node):
            continue
        if node.op_type in group_norm.POOL.names:
            sizes.follow_norm(node)
        if node.op_type not in conv.POOL.names:
            continue
        result, residual = node.outputs[0], node.inputs[RESIDUAL]
        dims = list(declared_dims(result) or ())
        if not dims or not residual:
            continue
        sizes.follow_convolution(node, len(dims))
        if not node.attributes.get_int("adds_residual"):
            continue
        if node.attributes.get_int("group") != 1:
            # A depthwise kernel would have to copy its residual first, so its batch stays unknown.
            if not result.is_graph_output():
                result.shape = ir.Shape([None, *dims[1:]])
            continue
        own, channels = sizes.of(result, len(dims)), (facts.shape(residual) or (None,))[-1]
        is_alike = own == sizes.of(residual, len(dims)) and channels == dims[-1]
        if not is_alike or not _is_private(residual, result):
            continue
        for axis, size in enumerate(own):
            if not isinstance(dims[axis], int):
                dims[axis] = f"{prefix}_{numbers.setdefault((axis, size), len(numbers))}"
        for value in (residual, result):
            value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(dims)


def _prefix(facts: Facts) -> str:
    """It sets the names apart from those of an earlier pass, or of a model merged with this."""
    digest = hashlib.sha256()
    for node in facts.nodes:
        digest.update(repr((node.op_type, [value.name for value in node.outputs])).encode())
        bias = node.inputs[BIAS] if is_in_region(node) and node.op_type in conv.POOL.names else None
        if bias and bias.const_value is not None:
            digest.update(bias.const_value.tobytes())
    return f"glufuse_{digest.hexdigest()[:12]}"


def _is_private(*values: ir.Value) -> bool:
    """Whether only a region reads them. Otherwise their names might reach the model's outputs."""
    for value in values:
        if value.producer() is None or value.is_graph_output():
            return False
        if not all(map(is_in_region, value.consumers())):
            return False
    return True
