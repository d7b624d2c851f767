"""The site for a max, average or global average pool inside a region of convolutions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.families.convolution.layouts import IMAGE_RANK
from glufuse.families.convolution.site import (
    NO_SCRATCH,
    ChannelsLastSite,
    Padding,
    Window,
    references,
)
from glufuse.fusion.options import Options
from glufuse.fusion.site import Attribute, Inputs, NodeSpec, Shape
from glufuse.graph.body import Body, Reference
from glufuse.graph.facts import Facts
from glufuse.graph.shapes.known import Array
from glufuse.weights.store import Store
from glufuse.workspace.plan import Plan

GLOBAL = "GlobalAveragePool"
# The fused op that replaces each standard op.
OP_TYPES = {
    "AveragePool": "AveragePooling",
    "MaxPool": "MaxPooling",
    GLOBAL: "GlobalAveragePooling",
}
# The check's samples have this many channels, to cover the kernel's strips of each width and a
# tail.
_SAMPLED_CHANNELS = 125


@dataclass(frozen=True, eq=False)
class Pooling(ChannelsLastSite):
    op_type: str  # the standard op's name
    x: ir.Value
    result: ir.Value
    dtype: ir.DataType
    window: Window
    counts_padding: bool = False

    @property
    def rank(self) -> int:
        return IMAGE_RANK

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return (self.x,)

    def spec(self, store: Store) -> NodeSpec:
        attributes: dict[str, Attribute] = {}
        if self.op_type != GLOBAL:
            attributes = {**self.window.attributes, "padding": np.array(Padding.NOTSET, np.int64)}
        if self.op_type == "AveragePool":
            attributes["count_include_pad"] = int(self.counts_padding)
        return NodeSpec(OP_TYPES[self.op_type], attributes, ["x"])

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        return {"x": self.to_last(op, operands[0])}

    def plan(self, facts: Facts, options: Options) -> Plan:
        return NO_SCRATCH

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        attributes = {} if self.op_type == GLOBAL else references("kernel_shape", "strides", "pads")
        if self.op_type == "AveragePool":
            attributes["count_include_pad"] = Reference("count_include_pad")
        image = self.to_first(op, inputs["x"])
        return [self.to_last(op, getattr(op, self.op_type)(image, **attributes))]

    def sample_shape(self, facts: Facts) -> Shape:
        return (2, _SAMPLED_CHANNELS, *self.window.sample_sides())

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        # The values are mostly negative, so that padding with zeros by mistake would change a max.
        yield {self.x: random.standard_normal(shape) - 2}
