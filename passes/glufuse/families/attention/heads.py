"""Describes how a tensor of queries, keys, values or results is laid out in the model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from glufuse.graph.body import Body
from glufuse.graph.shapes.known import Sizes

# Axes are counted from the end. A tensor of rank 2 or 3 lacks the leading ones.
BATCH, HEAD, POSITION, HEAD_DIM = -4, -3, -2, -1
# The axes that are merged into one axis of a reshaped value.
Group = tuple[int, ...]
# In a Group, this stands for the axis along which each KV head is repeated.
REPEAT = 1 << 8


def swapped_axes(rank: int) -> tuple[int, ...]:
    """Returns the `perm` of a Transpose of the last two axes."""
    return (*range(rank - 2), rank - 1, rank - 2)


@dataclass(frozen=True, eq=False)
class Heads:
    """A value that is [batch, head, position, head_dim] after a Transpose by `axes`."""

    value: ir.Value
    axes: tuple[int, ...]
    sizes: Sizes  # in the order after the Transpose
    is_merged: bool = False  # whether the value is [batch, position, heads * head_dim]
    # The values inside the site that only rearrange this one, with the Group of each of their axes.
    groups: Mapping[ir.Value, Sequence[Group]] = field(default_factory=dict)
    repeats: int = 1  # how often those values repeat each head
    # Whether the positions are its last axis, and the kernel is to read it that way.
    is_read_transposed: bool = False

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def head_dim(self) -> int:
        return self.sizes[HEAD_DIM] or 0

    @property
    def is_contiguous(self) -> bool:
        """Whether head_dim is the value's last axis, as the kernel prefers."""
        return self.axes[HEAD_DIM] == self.rank - 1

    @property
    def is_in_place(self) -> bool:
        return self.is_contiguous or self.is_read_transposed

    @property
    def node_axes(self) -> tuple[int, ...]:
        """The `axes` of the fused node's input, which `connect` may already have transposed."""
        return self.axes if self.is_in_place else tuple(range(self.rank))

    def is_one(self, axis: int) -> bool:
        return self.rank < -axis or self.sizes[axis] == 1

    @property
    def split_shape(self) -> list[int]:
        """The target of a Reshape that splits merged heads. It is all zeros if they are split."""
        return [0, 0, self.sizes[HEAD] or 0, self.head_dim] if self.is_merged else [0] * self.rank

    def connect(self, op: Body, value: ir.Value) -> ir.Value:
        return value if self.is_in_place else op.Transpose(value, perm=self.axes)

    def sample_sizes(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """Fits [batch, head, position, head_dim] to this tensor's rank and its proved 1s."""
        return tuple(1 if self.is_one(axis) else sizes[axis] for axis in range(-self.rank, 0))

    def sample_shape(self, sizes: Sequence[int]) -> tuple[int, ...]:
        ordered = self.sample_sizes(sizes)
        shape = tuple(ordered[place] for place in np.argsort(self.axes))
        return (*shape[:2], math.prod(shape[2:])) if self.is_merged else shape

    def measure(self, op: Body, axis: int) -> ir.Value:
        """Records the size of one axis at run time, as a tensor of one element."""
        if size := self.sizes[axis]:
            return op.integers([size])
        return op.entry(op.Shape(self.value), self.axes[axis])
