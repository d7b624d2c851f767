"""The site for a convolution of one or two dimensions, with its bias, activation and residual.

Its input may be a concatenation of channel slices from several images.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.families.activation import table
from glufuse.families.activation.site import ActivationSite, epilogue_attributes
from glufuse.families.convolution.filters import Filters
from glufuse.families.convolution.plan import (
    LINE_TAPS,
    MAX_BYTES,
    MIN_TILES,
    plan_convolution,
    winograd_workspace,
)
from glufuse.families.convolution.site import NO_SCRATCH, ChannelsLastSite, Window, references
from glufuse.families.projection.plan import MIN_WORKSPACE
from glufuse.fusion.options import Options
from glufuse.fusion.site import ABSENT, Attribute, Inputs, NodeSpec, Pool, Shape
from glufuse.graph import ops
from glufuse.graph.body import Body, Reference
from glufuse.graph.facts import Facts
from glufuse.graph.shapes.known import Array
from glufuse.weights.store import Store
from glufuse.workspace.plan import Plan

POOL = Pool("Convolution", 48)
MAX_PIECES = 8
# With fewer input or output channels, Winograd's transforms cost more than they save.
_MIN_WINOGRAD_CHANNELS = 8
_FIRST_OPSET_WITH_NUM_OUTPUTS = 18


@dataclass(frozen=True)
class Piece:
    """A range of an image's channels, with each pixel repeated `upsampling` times along H and W."""

    value: ir.Value
    total_channels: int  # how many the whole image has
    channels: range
    upsampling: int = 1

    @classmethod
    def whole(cls, value: ir.Value, total_channels: int) -> Piece:
        return cls(value, total_channels, range(total_channels))

    @property
    def is_whole(self) -> bool:
        return len(self.channels) == self.total_channels

    @property
    def bounds(self) -> Array:
        """The start and end of the channels, as Slice takes them.

        The end is open for a whole image, which may have another channel count if it broadcasts.
        """
        end = ops.SLICE_END if self.is_whole else self.channels.stop
        return np.array([self.channels.start, end], np.int64)


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(ChannelsLastSite):
    """result = activation(conv(pieces * gate, filters)) + residual"""

    pieces: tuple[Piece, ...]
    gate: ir.Value | None = None  # a factor for each channel of each batch entry
    filters: Filters
    window: Window
    is_depthwise: bool
    activation: ActivationSite | None = None  # in a GLU, it applies to the gate's half
    slopes: Array | None = None  # a PRelu's slope for each channel, in place of an activation
    residual: Piece | None = None
    is_residual_per_image: bool = False  # whether it has one pixel, as a time embedding does
    activates_sum: bool = False  # whether the residual is added before the activation
    result: ir.Value
    dtype: ir.DataType
    is_winograd: bool = False

    @property
    def rank(self) -> int:
        return self.window.rank

    @property
    def out_channels(self) -> int:
        return self.filters.count // self.filters.parts

    @property
    def in_channels(self) -> int:
        return self.out_channels if self.is_depthwise else self.filters.weight.shape[1]

    @property
    def is_activated(self) -> bool:
        return self.activation is not None or self.slopes is not None

    def suits_winograd(self, options: Options) -> bool:
        room = self._request([], options).room(MAX_BYTES)
        if winograd_workspace(MIN_TILES, self.filters.k) > room:
            return False
        axes = zip(self.window.kernel_shape, self.window.strides, strict=True)
        has_line = any(stride == 1 and taps in LINE_TAPS for taps, stride in axes)
        is_wide = min(self.filters.weight.shape[:2]) >= _MIN_WINOGRAD_CHANNELS
        return has_line and is_wide and self.gate is None

    @property
    def _by_role(self) -> Mapping[str, ir.Value]:
        values = {f"x_{index}": piece.value for index, piece in enumerate(self.pieces)}
        values |= {"gate": self.gate} if self.gate else {}
        return values | ({"residual": self.residual.value} if self.residual else {})

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return tuple(self._by_role.values())

    def spec(self, store: Store) -> NodeSpec:
        attributes: dict[str, Attribute] = {
            **self.window.attributes,
            "group": self.out_channels if self.is_depthwise else 1,
            "winograd": int(self.is_winograd),
            "residual_channels": (self.residual or Piece.whole(self.result, 1)).bounds,
            "images": len(self.pieces),
            "is_gated": int(self.gate is not None),
            "adds_residual": int(self.residual is not None),
            "activates_sum": int(self.activates_sum),
            "has_slopes": int(self.slopes is not None),
            **self.filters.attributes,
            **epilogue_attributes(self.activation),
        }
        if self.slopes is not None:
            attributes |= {"activation": table.LEAKY_RELU.name, "alpha": 0.0}
        for index, piece in enumerate(self.pieces):
            attributes[f"channels_{index}"] = piece.bounds
            attributes[f"upsampling_{index}"] = piece.upsampling
        if self.is_depthwise:
            attributes["shared_workspace_bytes"] = 0
        weights = {
            **self.filters.stored(store),
            "slopes": store.vector(ABSENT if self.slopes is None else self.slopes),
            **{r: store.vector(ABSENT) for r in ("gate", "residual") if r not in self._by_role},
        }
        count = len(self.pieces)
        roles = ["weights", "slopes", "bias", "gate", "residual", *(f"x_{n}" for n in range(count))]
        description = ops.type_name(weights["weights"].dtype)
        description += ", by Winograd's method" if self.is_winograd else ""
        return NodeSpec(POOL, attributes, roles, weights, description)

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        images = {value: self.to_last(op, value) for value in dict.fromkeys(operands)}
        return {role: images[value] for role, value in zip(self._by_role, operands, strict=True)}

    def plan(self, facts: Facts, options: Options) -> Plan:
        if self.is_depthwise:
            return NO_SCRATCH
        shape = [None, self.filters.k, self.filters.count]
        return plan_convolution(self._request(shape, options, winograd=self.is_winograd))

    @property
    def min_workspace(self) -> int:
        return 0 if self.is_depthwise else MIN_WORKSPACE

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        pieces = []
        for index, piece in enumerate(self.pieces):
            image = self.to_first(op, inputs[f"x_{index}"])
            pieces.append(_record_piece(op, piece, image, f"channels_{index}"))
        x = op.Concat(*pieces, axis=1) if len(pieces) > 1 else pieces[0]
        if self.gate:
            x = op.Mul(x, self.to_first(op, inputs["gate"]))
        # Conv takes `pads` or `auto_pad`, and not both.
        padding = self.window.padding
        padded = {"auto_pad": padding.name} if padding else references("pads")
        window = {**references("kernel_shape", "strides", "dilations"), **padded}
        weights = self.filters.unpack(op, inputs["weights"])
        result = op.Conv(x, weights, inputs["bias"], group=Reference("group"), **window)
        if not self.activates_sum:
            result = self._activate(op, result, inputs)
        if self.residual:
            added = self.to_first(op, inputs["residual"])
            result = op.Add(result, _record_piece(op, self.residual, added, "residual_channels"))
        if self.activates_sum:
            result = self._activate(op, result, inputs)
        return [self.to_last(op, result)]

    def _activate(self, op: Body, x: ir.Value, inputs: Inputs) -> ir.Value:
        if self.slopes is not None:
            return op.PRelu(x, self.per_channel(op, inputs["slopes"]))
        if self.activation is None:
            return x
        if self.filters.parts == 1:
            return self.activation.function.record(op, x)
        count = {"num_outputs": 2} if op.opset >= _FIRST_OPSET_WITH_NUM_OUTPUTS else {}
        halves = op.op_multi_out("Split", [x], {"axis": 1, **count}, num_outputs=2)
        return self.activation.function.record(op, *halves)

    def exact_constants(self, facts: Facts) -> Mapping[ir.Value, float]:
        return self.activation.exact_constants(facts) if self.activation else {}

    @property
    def arithmetic(self) -> Mapping[str, int]:
        return {"winograd": int(self.is_winograd)}

    def sample_shape(self, facts: Facts) -> Shape:
        step = math.lcm(*(piece.upsampling for piece in self.pieces))
        return (2, self.in_channels, *self.window.sample_sides(step))

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        batch, channels, *sides = shape
        one_pixel = [1] * len(sides)
        shapes: dict[ir.Value, Shape] = (
            {self.gate: (batch, channels, *one_pixel)} if self.gate else {}
        )
        if self.residual:
            outputs = [self.window.output_side(axis, side) for axis, side in enumerate(sides)]
            pixels = one_pixel if self.is_residual_per_image else outputs
            shapes[self.residual.value] = (batch, self.residual.total_channels, *pixels)
        for piece in self.pieces:
            shapes[piece.value] = (
                batch,
                piece.total_channels,
                *(x // piece.upsampling for x in sides),
            )
        # The second batch entry has larger values, to cover more of the activation's range.
        spread = np.array([1, 8]).reshape(batch, 1, *one_pixel)
        yield {value: spread * random.standard_normal(sizes) for value, sizes in shapes.items()}


def _record_piece(op: Body, piece: Piece, image: ir.Value, bounds: str) -> ir.Value:
    """Records the nodes that extract a piece from a channels-first image.

    `bounds` names the attribute that holds the start and end of its channels.
    """
    if not piece.is_whole:
        start, end = (op.entry(op.parameter(bounds), index) for index in range(2))
        image = op.Slice(image, start, end, op.integers([1]))
    if piece.upsampling == 1:
        return image
    scales = np.array([1, 1, piece.upsampling, piece.upsampling], np.float32)
    no_region = op.Constant(value=ir.tensor(np.zeros(0, np.float32)))
    rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return op.Resize(image, no_region, op.Constant(value=ir.tensor(scales)), **rounding)
