"""The site for a 2-D convolution with its bias, activation and residual.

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
from glufuse.families.convolution.layouts import TO_FIRST, TO_LAST
from glufuse.families.convolution.plan import (
    MAX_BYTES,
    MIN_TILES,
    plan_convolution,
    winograd_workspace,
)
from glufuse.families.convolution.site import (
    NO_SCRATCH,
    ChannelsLastSite,
    Window,
    references,
)
from glufuse.families.projection.plan import MIN_WORKSPACE
from glufuse.fusion.options import Options
from glufuse.fusion.site import Attribute, Inputs, NodeSpec, Pool, Shape
from glufuse.graph import ops
from glufuse.graph.body import Body, Reference
from glufuse.graph.facts import Facts
from glufuse.graph.shapes.known import Array
from glufuse.weights.store import Store
from glufuse.weights.stored import Weight
from glufuse.workspace.plan import Plan

POOL = Pool("Convolution", 32)
MAX_PIECES = 8
# With fewer input or output channels, Winograd's transforms cost more than they save.
_MIN_WINOGRAD_CHANNELS = 8
# This placeholder stands for an absent gate or residual, so that the other inputs keep their
# positions.
_ABSENT = np.zeros((1, 1, 1, 1), np.float32)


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
    """result = activation(conv(pieces * gate, weight * scales) + bias) + residual"""

    pieces: tuple[Piece, ...]
    gate: ir.Value | None = None  # a factor for each channel of each batch entry
    weight: Weight
    scales: Array  # a factor for each output channel
    bias: Array
    window: Window
    is_depthwise: bool
    activation: ActivationSite | None = None
    residual: Piece | None = None
    result: ir.Value
    is_winograd: bool = False

    @property
    def out_channels(self) -> int:
        return self.weight.shape[0]

    @property
    def k(self) -> int:
        """The K of the equivalent GEMM, which is the number of values in one window."""
        return self.weight.size // self.out_channels

    @property
    def in_channels(self) -> int:
        return self.out_channels if self.is_depthwise else self.weight.shape[1]

    @property
    def has_swish(self) -> bool:
        return self.activation is not None and self.activation.function is table.SWISH

    def suits_winograd(self, options: Options) -> bool:
        room = self._request([], options).room(MAX_BYTES)
        if winograd_workspace(MIN_TILES, self.k) > room:
            return False
        window = self.window
        is_dense = window.kernel_shape == (3, 3) and window.strides == window.dilations == (1, 1)
        is_wide = min(self.weight.shape[:2]) >= _MIN_WINOGRAD_CHANNELS
        return is_dense and is_wide and self.gate is None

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
            **epilogue_attributes(self.activation),
        }
        for index, piece in enumerate(self.pieces):
            attributes[f"channels_{index}"] = piece.bounds
            attributes[f"upsampling_{index}"] = piece.upsampling
        if self.is_depthwise:
            attributes["shared_workspace_bytes"] = 0
        weights = {
            "weights": store.copy(self.weight),
            "scales": store.vector(self.scales.astype(np.float32).reshape(-1, 1, 1, 1)),
            "bias": store.vector(self.bias.astype(np.float32)),
            **{r: store.vector(_ABSENT) for r in ("gate", "residual") if r not in self._by_role},
        }
        count = len(self.pieces)
        roles = ["weights", "scales", "bias", "gate", "residual", *(f"x_{n}" for n in range(count))]
        description = "float32, by Winograd's method" if self.is_winograd else "float32"
        return NodeSpec(POOL, attributes, roles, weights, description)

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        images = {value: op.Transpose(value, perm=TO_LAST) for value in dict.fromkeys(operands)}
        return {role: images[value] for role, value in zip(self._by_role, operands, strict=True)}

    def plan(self, facts: Facts, options: Options) -> Plan:
        if self.is_depthwise:
            return NO_SCRATCH
        shape = [None, self.k, self.out_channels]
        return plan_convolution(self._request(shape, options, winograd=self.is_winograd))

    @property
    def min_workspace(self) -> int:
        return 0 if self.is_depthwise else MIN_WORKSPACE

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        pieces = []
        for index, piece in enumerate(self.pieces):
            pieces.append(_record_piece(op, piece, inputs[f"x_{index}"], f"channels_{index}"))
        x = op.Concat(*pieces, axis=1) if len(pieces) > 1 else pieces[0]
        if self.gate:
            x = op.Mul(x, op.Transpose(inputs["gate"], perm=TO_FIRST))
        weights = inputs["weights"]
        if (self.scales != 1).any():
            weights = op.Mul(weights, inputs["scales"])
        # Conv takes `pads` or `auto_pad`, and not both.
        padding = self.window.padding
        padded = {"auto_pad": padding.name} if padding else references("pads")
        window = {**references("kernel_shape", "strides", "dilations"), **padded}
        result = op.Conv(x, weights, inputs["bias"], group=Reference("group"), **window)
        if self.activation:
            result = self.activation.function.record(op, result)
        if self.residual:
            added = _record_piece(op, self.residual, inputs["residual"], "residual_channels")
            result = op.Add(result, added)
        return [op.Transpose(result, perm=TO_LAST)]

    @property
    def arithmetic(self) -> Mapping[str, int]:
        return {"winograd": int(self.is_winograd)}

    def sample_shape(self, facts: Facts) -> Shape:
        step = math.lcm(*(piece.upsampling for piece in self.pieces))
        return (2, self.in_channels, *self.window.sample_sides(step))

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        batch, channels, *sides = shape
        shapes: dict[ir.Value, Shape] = {self.gate: (batch, channels, 1, 1)} if self.gate else {}
        if self.residual:
            outputs = (self.window.output_side(axis, side) for axis, side in enumerate(sides))
            shapes[self.residual.value] = (batch, self.residual.total_channels, *outputs)
        for piece in self.pieces:
            shapes[piece.value] = (
                batch,
                piece.total_channels,
                *(x // piece.upsampling for x in sides),
            )
        # The second batch entry has larger values, to cover more of the activation's range.
        spread = np.array([1, 8]).reshape(batch, 1, 1, 1)
        yield {value: spread * random.standard_normal(sizes) for value, sizes in shapes.items()}


def _record_piece(op: Body, piece: Piece, image: ir.Value, bounds: str) -> ir.Value:
    """Records the nodes that extract a piece from an NHWC image, and returns it as NCHW.

    `bounds` names the attribute that holds the start and end of its channels.
    """
    image = op.Transpose(image, perm=TO_FIRST)
    if not piece.is_whole:
        start, end = (op.entry(op.parameter(bounds), index) for index in range(2))
        image = op.Slice(image, start, end, op.integers([1]))
    if piece.upsampling == 1:
        return image
    scales = np.array([1, 1, piece.upsampling, piece.upsampling], np.float32)
    no_region = op.Constant(value=ir.tensor(np.zeros(0, np.float32)))
    rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return op.Resize(image, no_region, op.Constant(value=ir.tensor(scales)), **rounding)
