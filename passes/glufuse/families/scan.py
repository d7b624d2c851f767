"""CumSum."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse import tiling
from glufuse.body import Body, Reference
from glufuse.facts import Facts
from glufuse.families.site import (
    LONG_AXIS,
    Form,
    Inputs,
    Shape,
    Site,
    assumed_rank,
    draw_spread,
    short_shape,
    upper_bounds,
)
from glufuse.formats.store import Store
from glufuse.options import Options
from glufuse.shapes.known import Array
from glufuse.tiling.planner import product

# Below these, measured against ONNX Runtime's CumSum, ours is no faster. Down columns its own
# float32 scan is vectorized, so only threads gain; by bits of an element: (columns, elements).
_LEAST_ELEMENTS = 1024
_LEAST_COLUMN_SCAN = {16: (64, _LEAST_ELEMENTS), 32: (256, 1 << 18)}


@dataclass(frozen=True, eq=False)
class Scan(Site):
    IS_EXACT = True

    x: ir.Value
    result: ir.Value
    dtype: ir.DataType
    axis: int
    exclusive: int
    reverse: int

    @property
    def kind(self) -> str:
        return "CumSum"

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return (self.x,)

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return (self.result,)

    def form(self, store: Store) -> Form:
        flags = {"exclusive": self.exclusive, "reverse": self.reverse}
        return Form("CumSum", {"axis": np.array(self.axis, np.int64), **flags}, ["x"])

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        return {"x": operands[0]}

    def plan(self, facts: Facts, options: Options) -> tiling.Plan:
        shape = upper_bounds(facts, self.x, options) or [None] * assumed_rank(self.axis)
        axis = self.axis % len(shape)
        last_axis = product(shape[axis + 1 :]) == 1
        split = axis if last_axis else axis + 1
        folded = [product(shape[:split]), product(shape[split:])]
        return self._plan(folded, options, last_axis=last_axis)

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        flags = {name: Reference(name) for name in ("exclusive", "reverse")}
        return [op.narrow(op.CumSum(op.widen(inputs["x"]), op.parameter("axis"), **flags))]

    def why_unprofitable(self, facts: Facts) -> str | None:
        hint = facts.hint(self.x)
        sizes = hint.sizes if hint else [None] * assumed_rank(self.axis)
        inner, least = product(sizes[self.axis % len(sizes) + 1 :]), _LEAST_ELEMENTS
        if inner != 1:
            columns, least = _LEAST_COLUMN_SCAN[self.dtype.bitwidth]
            if (inner or 0) < columns:
                return "its rows are not known to be long enough for vectors to be faster"
        return "it is too small to get faster" if (product(sizes) or least) < least else None

    def sample_shape(self, facts: Facts) -> Shape:
        return short_shape(facts, self.x, self.axis, LONG_AXIS) or (LONG_AXIS,)

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        return draw_spread(random, {self.x: shape})
