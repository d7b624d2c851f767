"""The window and the base class that the sites of a region share.

Their fused nodes work channels-last. Each site has its own Transposes before and after it, so it
can be checked and applied alone.
"""

from __future__ import annotations

import enum
import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from glufuse.families.convolution import layouts
from glufuse.families.convolution.plan import KIND
from glufuse.fusion.site import Attribute, Site
from glufuse.graph import ops
from glufuse.graph.body import Body, Reference
from glufuse.graph.facts import Facts
from glufuse.workspace.plan import Plan

NO_SCRATCH = Plan(1, "pixels", None, 0, 0, 0)
# The output height and width of the check's samples. They give whole tiles and runs of windows, and
# a partial one. They are enough for Winograd's method to pay.
_SAMPLED_WINDOWS: tuple[int, ...] = (7, 7)


class Padding(enum.IntEnum):
    """The values of ONNX's `auto_pad`."""

    NOTSET = 0
    SAME_UPPER = 1
    SAME_LOWER = 2


@dataclass(frozen=True)
class Window:
    """It has one or two dimensions."""

    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    pads: tuple[int, ...] = (0, 0, 0, 0)
    padding: Padding = Padding.NOTSET

    @property
    def rank(self) -> int:
        """The rank of the images that it slides over."""
        return len(self.kernel_shape) + 2

    @property
    def spans(self) -> list[int]:
        """The height and width that the kernel spans, including its dilation."""
        pairs = zip(self.kernel_shape, self.dilations, strict=True)
        return [(taps - 1) * dilation + 1 for taps, dilation in pairs]

    @property
    def attributes(self) -> Mapping[str, Attribute]:
        lists = {name: getattr(self, name) for name in ("kernel_shape", "strides", "dilations")}
        return {**lists, "pads": self.pads, "padding": int(self.padding)}

    @property
    def fits_in_padding(self) -> bool:
        """Whether it gives a result even for an image that has no pixels along some axis."""
        count = len(self.spans)
        return any(sum(self.pads[axis::count]) >= self.spans[axis] for axis in range(count))

    def sample_sides(self, step: int = 1) -> list[int]:
        """Returns the height and width of a sample input, rounded up to multiples of `step`."""
        sides, counts = [], _SAMPLED_WINDOWS
        if self.rank == layouts.SEQUENCE_RANK:
            # With a stride of 1, it must be long enough for tiles whose pixels are dilated.
            counts = (math.prod(counts) // 2 + 4 * self.dilations[0] * (self.strides == (1,)),)
        for span, stride, count in zip(self.spans, self.strides, counts, strict=True):
            sides.append(-(-(span + stride * (count - 1)) // step) * step)
        return sides

    def output_side(self, axis: int, side: int) -> int:
        if self.padding:
            return -(-side // self.strides[axis])
        padded = side + self.pads[axis] + self.pads[axis + len(self.strides)]
        return (padded - self.spans[axis]) // self.strides[axis] + 1


def references(*names: str) -> dict[str, Reference]:
    return {name: Reference(name, ir.AttributeType.INTS) for name in names}


class ChannelsLastSite(Site):
    PAYS_IN_GROUPS = True

    result: ir.Value

    @property
    @abstractmethod
    def rank(self) -> int:
        """The rank of its images."""

    @property
    def output_axes(self) -> tuple[int, ...]:
        return layouts.to_first(self.rank)

    def needs_float32(self, facts: Facts) -> bool:
        return self.dtype != ops.FLOAT32

    def to_last(self, op: Body, image: ir.Value) -> ir.Value:
        return op.Transpose(image, perm=layouts.to_last(self.rank))

    def to_first(self, op: Body, image: ir.Value) -> ir.Value:
        return op.Transpose(image, perm=layouts.to_first(self.rank))

    def per_channel(self, op: Body, vector: ir.Value) -> ir.Value:
        """Reshapes a vector so that it broadcasts along a channels-first image's channels."""
        return op.Reshape(vector, op.integers([-1] + [1] * (self.rank - 2)))

    @property
    def kind(self) -> str:
        return KIND

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return (self.result,)
