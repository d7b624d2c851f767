"""The sum of a XOR b."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse import tiling
from glufuse.body import Body, Reference
from glufuse.facts import Facts
from glufuse.families.site import Form, Inputs, Shape, Site, short_shape, upper_bounds
from glufuse.formats.store import Store
from glufuse.options import Options
from glufuse.shapes.known import Array

KIND = "ReduceXorSum"
INT16_RANGE = (-(2**15), 2**15 - 1)
# Enough large elements to overflow an int32 sum.
_OVERFLOWING_LENGTH = 70_001


@dataclass(frozen=True, eq=False)
class XorSum(Site):
    IS_EXACT = True

    a: ir.Value
    b: ir.Value
    result: ir.Value
    sum_type: ir.DataType
    keepdims: int
    saturates: bool = False  # the sum is clipped to int16
    dtype: ir.DataType = ir.DataType.INT16

    @property
    def kind(self) -> str:
        return KIND

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return (self.a, self.b)

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return (self.result,)

    def form(self, store: Store) -> Form:
        attributes = {"keepdims": self.keepdims}
        if self.saturates:
            return Form(f"Saturated{KIND}", {**attributes, "sum_type": int(self.sum_type)}, "ab")
        return Form(f"{KIND}{self.sum_type.bitwidth}", attributes, "ab")

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        return dict(zip("ab", operands, strict=True))

    def plan(self, facts: Facts, options: Options) -> tiling.Plan:
        shape = upper_bounds(facts, self.a, options)
        return self._plan([None] if shape is None else shape, options)

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        sum_type = Reference("sum_type" if self.saturates else "T")
        wide = op.Cast(op.BitwiseXor(inputs["a"], inputs["b"]), to=sum_type)
        total = op.ReduceSum(wide, keepdims=Reference("keepdims"))
        if not self.saturates:
            return [total]
        limits = (op.Cast(op.integers(limit), to=sum_type) for limit in INT16_RANGE)
        return [op.narrow(op.Clip(total, *limits))]

    def sample_shape(self, facts: Facts) -> Shape:
        return short_shape(facts, self.a, -1, _OVERFLOWING_LENGTH)

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        a, b = (random.integers(*INT16_RANGE, shape, np.int16, endpoint=True) for _ in range(2))
        for first, second in ((a, b), (a >> 12, b >> 12), (a & 0x7FFF | 0x7F00, b & 0xFF)):
            yield {self.b: np.asarray(second, np.int16), self.a: np.asarray(first, np.int16)}
