"""The window and the base class that the sites of convolutions and pools share.

Their fused nodes work channels-last. Each site has its own Transposes before and after it, so it
can be checked and applied alone.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from glufuse.families.convolution import layouts
from glufuse.families.convolution.plan import KIND
from glufuse.fusion.site import Attribute, Site
from glufuse.graph import ops
from glufuse.graph.body import Reference
from glufuse.workspace.plan import Plan

NO_SCRATCH = Plan(1, "pixels", None, 0, 0, 0)
# The output height and width of the check's samples. They give whole tiles and runs of windows, and
# a partial one.
_SAMPLED_WINDOWS = (5, 7)


class Padding(enum.IntEnum):
    """The values of ONNX's `auto_pad`."""

    NOTSET = 0
    SAME_UPPER = 1
    SAME_LOWER = 2


@dataclass(frozen=True)
class Window:
    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    pads: tuple[int, ...] = (0, 0, 0, 0)
    padding: Padding = Padding.NOTSET

    @property
    def spans(self) -> list[int]:
        """The height and width that the kernel spans, including its dilation."""
        pairs = zip(self.kernel_shape, self.dilations, strict=True)
        return [(taps - 1) * dilation + 1 for taps, dilation in pairs]

    @property
    def attributes(self) -> Mapping[str, Attribute]:
        lists = {name: getattr(self, name) for name in ("kernel_shape", "strides", "dilations")}
        return {**lists, "pads": self.pads, "padding": int(self.padding)}

    def sample_sides(self, step: int = 1) -> list[int]:
        """Returns the height and width of a sample input, rounded up to multiples of `step`."""
        sides = []
        for span, stride, count in zip(self.spans, self.strides, _SAMPLED_WINDOWS, strict=True):
            sides.append(-(-(span + stride * (count - 1)) // step) * step)
        return sides

    def output_side(self, axis: int, side: int) -> int:
        if self.padding:
            return -(-side // self.strides[axis])
        padded = side + self.pads[axis] + self.pads[axis + 2]
        return (padded - self.spans[axis]) // self.strides[axis] + 1


def references(*names: str) -> dict[str, Reference]:
    return {name: Reference(name, ir.AttributeType.INTS) for name in names}


class ChannelsLastSite(Site):
    OUTPUT_AXES = layouts.TO_FIRST
    PAYS_IN_GROUPS = True

    dtype = ops.FLOAT32
    result: ir.Value
    window: Window

    @property
    def kind(self) -> str:
        return KIND

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return (self.result,)
