"""What matching returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from glufuse import ops
from glufuse.shapes.known import Array


class Refused(Exception):
    """Raised inside a rule for a near-site. The message is the reason that the report gives."""


@dataclass(frozen=True)
class Refusal:
    kind: str
    output: ir.Value
    reason: str


@dataclass(frozen=True)
class Weight:
    """A stored tensor, and the transposes and casts between it and its reader."""

    source: ir.Value
    tensor: ir.TensorProtocol
    transposed: bool = False
    casts: tuple[ir.DataType, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.tensor.shape.numpy())
        return shape[::-1] if self.transposed else shape

    def read(self) -> Array:
        array = self.tensor.numpy()
        for dtype in self.casts:
            array = array.astype(dtype.numpy(), copy=False)
        return array.T if self.transposed else array


@dataclass(frozen=True)
class Quantization:
    """The rest of a MatMulNBits weight."""

    block_size: int
    accuracy_level: int
    scales: Weight
    zero_points: Weight | None


@dataclass(frozen=True, eq=False)
class Projection:
    """scale * (input @ weight[:, columns]) + bias, for a weight of [depth, width]."""

    input: ir.Value
    weight: Weight
    depth: int
    width: int
    bias: Array  # float32, one for each of `columns`
    scale: float = 1.0
    quantization: Quantization | None = None
    columns: slice = field(default_factory=lambda: slice(None))

    @property
    def size(self) -> int:
        return len(self.bias)

    @property
    def stored(self) -> list[Weight]:
        parts = self.quantization
        extra = [parts.scales, parts.zero_points] if parts else []
        return [self.weight, *(weight for weight in extra if weight)]


@dataclass(frozen=True)
class Block:
    gate: Projection
    value: Projection
    down: Projection

    @property
    def stored(self) -> list[Weight]:
        return [*self.gate.stored, *self.value.stored, *self.down.stored]


@dataclass(frozen=True)
class Halves:
    """Gate and value as slices of one axis of one tensor."""

    axis: int
    size: int
    gate: slice
    value: slice


@dataclass(frozen=True, eq=False)
class Site:
    """The nodes between `inputs` and `output`, as one op."""

    kind: str
    op: str  # a block's name still lacks the suffix of its weight format
    inputs: tuple[ir.Value, ...]
    output: ir.Value
    dtype: ir.DataType  # of the inputs
    attributes: Mapping[str, int | Array] = field(default_factory=dict)
    gate: ops.Gate | None = None
    gate_bias: ir.Value | None = None  # of a BiasGelu: added to the first input, ahead of the op
    gate_scale: float = 1.0  # of a ScaledSiLU: multiplies the first input, ahead of the op
    halves: Halves | None = None
    block: Block | None = None

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return (*self.inputs, self.gate_bias) if self.gate_bias else self.inputs

    @property
    def assumed_rank(self) -> int:
        """For an input of unknown rank: one that has the site's axis, last only if that is -1."""
        axis = int(self.attributes.get("axis", -1))
        return max(2, axis + 2, -axis)

    @property
    def prepares_gate(self) -> bool:
        return self.gate_bias is not None or self.gate_scale != 1


def number(value: float) -> Array:
    """A float attribute. It is a tensor, because a function body at opset 11 can read no other."""
    return np.array(value, np.float32)
