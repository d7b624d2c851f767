"""A 2-D convolution with its bias, activation and residual. It reads slices of several images."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from glufuse import ops, tiling
from glufuse.body import Body, Reference, number
from glufuse.facts import Facts
from glufuse.families.imaging import NO_SCRATCH, Imaging, Padding, Window, references
from glufuse.families.site import Attribute, Form, Inputs, Shape
from glufuse.formats.store import Store
from glufuse.formats.weights import Weight
from glufuse.layouts import TO_FIRST, TO_LAST
from glufuse.options import Options
from glufuse.shapes.known import Array

MOST_PIECES = 8
# The end of a Slice that takes all.
ALL = np.iinfo(np.int64).max
# With fewer channels on either side, Winograd's transforms cost more than they save.
_LEAST_WINOGRAD_CHANNELS = 8
# A function cannot take optional inputs, so this stands for an absent image.
_ABSENT = np.zeros((1, 1, 1, 1), np.float32)


class Curve(enum.IntEnum):
    """The values of the attribute `activation`."""

    NONE = 0
    SWISH = 1
    RELU = 2
    CLIP = 3
    HARD_SWISH = 4
    SIGMOID = 5

    def record(self, op: Body, x: ir.Value) -> ir.Value:
        if self is Curve.SWISH:
            swish: ir.Value = ops.swish(op, x)
            return swish
        if self is Curve.CLIP:
            return op.Clip(x, op.parameter("low"), op.parameter("high"))
        if self is Curve.HARD_SWISH:
            return op.Mul(x, op.HardSigmoid(x, alpha=1 / 6, beta=0.5))
        return op.Relu(x) if self is Curve.RELU else op.Sigmoid(x)


@dataclass(frozen=True)
class Piece:
    """Some channels of an image, with each pixel repeated along both sides."""

    value: ir.Value
    width: int  # the image's channels
    channels: range
    upsampling: int = 1

    @classmethod
    def whole(cls, value: ir.Value, width: int) -> Piece:
        return cls(value, width, range(width))

    @property
    def bounds(self) -> Array:
        """A whole image may have another width, if it broadcasts."""
        is_whole = len(self.channels) == self.width
        return np.array([self.channels.start, ALL if is_whole else self.channels.stop], np.int64)


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(Imaging):
    """result = curve(conv(pieces * gate, weight * scales) + bias) + residual"""

    pieces: tuple[Piece, ...]
    gate: ir.Value | None = None  # a factor for each channel of each batch entry
    weight: Weight
    scales: Array  # for each channel of the result
    bias: Array
    window: Window
    is_depthwise: bool
    curve: Curve = Curve.NONE
    parameters: Mapping[str, float] = field(default_factory=dict)
    residual: Piece | None = None
    result: ir.Value
    is_winograd: bool = False

    @property
    def width(self) -> int:
        return self.weight.shape[0]

    @property
    def depth(self) -> int:
        """How many values make one result."""
        return self.weight.size // self.width

    @property
    def channels(self) -> int:
        return self.width if self.is_depthwise else self.weight.shape[1]

    @property
    def suits_winograd(self) -> bool:
        window = self.window
        is_dense = window.kernel_shape == (3, 3) and window.strides == window.dilations == (1, 1)
        is_wide = min(self.weight.shape[:2]) >= _LEAST_WINOGRAD_CHANNELS
        return is_dense and is_wide and self.gate is None

    @property
    def _by_role(self) -> Mapping[str, ir.Value]:
        values = {f"x_{index}": piece.value for index, piece in enumerate(self.pieces)}
        values |= {"gate": self.gate} if self.gate else {}
        return values | ({"residual": self.residual.value} if self.residual else {})

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return tuple(self._by_role.values())

    def form(self, store: Store) -> Form:
        choices = {
            "activation": self.curve,
            "is_gated": self.gate is not None,
            "adds_residual": self.residual is not None,
        }
        numbers = {"alpha": 0, "low": 0, "high": 0, **self.parameters}
        attributes: dict[str, Attribute] = {
            **self.window.attributes,
            "group": self.width if self.is_depthwise else 1,
            "winograd": int(self.is_winograd),
            "residual_channels": (self.residual or Piece.whole(self.result, 1)).bounds,
            **{name: np.array(choice, np.int64) for name, choice in choices.items()},
            **{name: number(value) for name, value in numbers.items()},
        }
        for index, piece in enumerate(self.pieces):
            attributes[f"channels_{index}"] = piece.bounds
            attributes[f"upsampling_{index}"] = np.array(piece.upsampling, np.int64)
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
        return Form(
            f"Convolution{count if count > 1 else ''}", attributes, roles, weights, description
        )

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        images = {value: op.Transpose(value, perm=TO_LAST) for value in dict.fromkeys(operands)}
        return {role: images[value] for role, value in zip(self._by_role, operands, strict=True)}

    def plan(self, facts: Facts, options: Options) -> tiling.Plan:
        if self.is_depthwise:
            return NO_SCRATCH
        return self._plan([None, self.depth, self.width], options, winograd=self.is_winograd)

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        def read(op: Body, role: str, bounds: str) -> ir.Value:
            ends = (op.entry(op.parameter(bounds), index) for index in range(2))
            return op.Slice(op.Transpose(inputs[role], perm=TO_FIRST), *ends, op.integers([1]))

        pieces = []
        for index in range(len(self.pieces)):
            piece = read(op, f"x_{index}", f"channels_{index}")
            pieces.append(_record_upsampling(op, piece, f"upsampling_{index}"))
        joined = op.Concat(*pieces, axis=1) if len(pieces) > 1 else pieces[0]

        def gated(op: Body) -> ir.Value:
            return op.Mul(joined, op.Transpose(inputs["gate"], perm=TO_FIRST))

        sums = _record_convolution(op, op.when("is_gated", 1, gated, joined), inputs)
        bent = sums
        for curve in list(Curve)[1:]:
            bent = op.when("activation", curve, functools.partial(curve.record, x=sums), bent)

        def added(op: Body) -> ir.Value:
            return op.Add(bent, read(op, "residual", "residual_channels"))

        return [op.Transpose(op.when("adds_residual", 1, added, bent), perm=TO_LAST)]

    @property
    def arithmetic(self) -> Mapping[str, int]:
        return {"winograd": int(self.is_winograd)}

    def sample_shape(self, facts: Facts) -> Shape:
        step = math.lcm(*(piece.upsampling for piece in self.pieces))
        return (2, self.channels, *self.window.sample_sides(step))

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        batch, channels, *sides = shape
        shapes: dict[ir.Value, Shape] = {self.gate: (batch, channels, 1, 1)} if self.gate else {}
        if self.residual:
            outputs = (self.window.output_side(axis, side) for axis, side in enumerate(sides))
            shapes[self.residual.value] = (batch, self.residual.width, *outputs)
        for piece in self.pieces:
            shapes[piece.value] = (batch, piece.width, *(x // piece.upsampling for x in sides))
        # The second image reaches further along the activation.
        spread = np.array([1, 8]).reshape(batch, 1, 1, 1)
        yield {value: spread * random.standard_normal(sizes) for value, sizes in shapes.items()}


def _record_upsampling(op: Body, image: ir.Value, attribute: str) -> ir.Value:
    def repeat(op: Body) -> ir.Value:
        side = op.widen(op.Reshape(op.parameter(attribute), op.integers([1])))
        scales = op.Concat(op.Constant(value=ir.tensor(np.ones(2, np.float32))), side, side, axis=0)
        no_region = op.Constant(value=ir.tensor(np.zeros(0, np.float32)))
        rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return op.Resize(image, no_region, scales, **rounding)

    return op.choose(attribute, 1, lambda op: op.Identity(image), repeat)


def _record_convolution(op: Body, x: ir.Value, inputs: Inputs, padding: int = 0) -> ir.Value:
    """With this kind of padding or a later one: Conv takes `pads` or `auto_pad`, and not both."""

    def convolve(op: Body) -> ir.Value:
        padded = {"auto_pad": Padding(padding).name} if padding else references("pads")
        window = {**references("kernel_shape", "strides", "dilations"), **padded}
        weights = op.Mul(inputs["weights"], inputs["scales"])
        return op.Conv(x, weights, inputs["bias"], group=Reference("group"), **window)

    if padding == max(Padding):
        return convolve(op)
    later = functools.partial(_record_convolution, x=x, inputs=inputs, padding=padding + 1)
    return op.choose("padding", padding, convolve, later)
