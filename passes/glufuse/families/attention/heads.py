"""A tensor of attention's heads, as a site finds it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from glufuse.graph.body import Body
from glufuse.graph.shapes.known import Sizes

# The axes, counted from the end. A tensor of lower rank lacks the first.
BATCH, HEAD, POSITION, DEPTH = -4, -3, -2, -1
# The axes that make up one axis of another value. This one counts the repeats of a head.
Group = tuple[int, ...]
REPEAT = 1 << 8


@dataclass(frozen=True, eq=False)
class Heads:
    """After a Transpose by `axes`, the value is [batch, head, position, depth]."""

    value: ir.Value
    axes: tuple[int, ...]
    sizes: Sizes  # in that order
    is_merged: bool = False  # it is [batch, position, head * depth]
    # The site's inner values that only rearrange it, and repeat each head so often.
    groups: Mapping[ir.Value, Sequence[Group]] = field(default_factory=dict)
    repeats: int = 1

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def depth(self) -> int:
        return self.sizes[DEPTH] or 0

    @property
    def has_rows(self) -> bool:
        """Whether its depth is contiguous, as the kernel needs."""
        return self.axes[DEPTH] == self.rank - 1

    @property
    def node_axes(self) -> tuple[int, ...]:
        """For what `connect` gives."""
        return self.axes if self.has_rows else tuple(range(self.rank))

    def is_one(self, axis: int) -> bool:
        return self.rank < -axis or self.sizes[axis] == 1

    @property
    def split_shape(self) -> list[int]:
        """For a Reshape that sets its heads apart, or else changes nothing."""
        return [0, 0, self.sizes[HEAD] or 0, self.depth] if self.is_merged else [0] * self.rank

    def connect(self, op: Body, value: ir.Value) -> ir.Value:
        return value if self.has_rows else op.Transpose(value, perm=self.axes)

    def sample_sizes(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """These four, but for those that it lacks or that are proved to be 1."""
        return tuple(1 if self.is_one(axis) else sizes[axis] for axis in range(-self.rank, 0))

    def sample_shape(self, sizes: Sequence[int]) -> tuple[int, ...]:
        ordered = self.sample_sizes(sizes)
        shape = tuple(ordered[place] for place in np.argsort(self.axes))
        return (*shape[:2], math.prod(shape[2:])) if self.is_merged else shape

    def measure(self, op: Body, axis: int) -> ir.Value:
        """One of its sizes at run time, as a vector."""
        if size := self.sizes[axis]:
            return op.integers([size])
        return op.entry(op.Shape(self.value), self.axes[axis])
