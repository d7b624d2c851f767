"""Lets a convolution write its result over its residual, which saves a third of its memory traffic.

ONNX Runtime allows that only if the model declares the same shape for both. So their dynamic sizes
get names here, where the windows between the two prove that they are equal.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from glufuse.families.convolution import conv, group_norm
from glufuse.families.convolution.nodes import FIRST_IMAGE, RESIDUAL, is_in_region
from glufuse.families.convolution.site import Padding, Window
from glufuse.graph.editing import values_of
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


def name_equal_sizes(facts: Facts, added: Sequence[ir.Node]) -> None:
    """`added` holds the nodes that this pass has made, in the order of the graph."""
    sizes, names = _Sizes(), dict[tuple[int, _Size], str]()
    taken = {dim for value in values_of(facts.model.graph) for dim in declared_dims(value) or ()}
    fresh = (name for n in itertools.count() if (name := f"glufuse_size_{n}") not in taken)
    for node in filter(is_in_region, added):
        if node.op_type in group_norm.POOL.names:
            sizes.follow_norm(node)
        if node.op_type not in conv.POOL.names:
            continue
        result, residual = node.outputs[0], node.inputs[RESIDUAL]
        rank = len(node.attributes.get_ints("kernel_shape", ())) + 2
        sizes.follow_convolution(node, rank)
        if not residual or not node.attributes.get_int("adds_residual"):
            continue
        own, proved = sizes.of(result, rank), declared_dims(result)
        if own != sizes.of(residual, rank) or not proved or not _is_private(residual, result):
            continue
        if (facts.shape(residual) or (None,))[-1] != proved[-1]:
            continue
        dims = list(proved)
        for axis, size in enumerate(own):
            if not isinstance(dims[axis], int):
                dims[axis] = names.setdefault((axis, size), next(fresh))
        for value in (residual, result):
            value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(dims)


def _is_private(*values: ir.Value) -> bool:
    """Whether only a region reads them. Otherwise their names might reach the model's outputs."""
    for value in values:
        if value.producer() is None or value.is_graph_output():
            return False
        if not all(map(is_in_region, value.consumers())):
            return False
    return True
