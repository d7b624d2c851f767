"""Activations and GLUs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse import ops, tiling
from glufuse.body import Body, number
from glufuse.facts import Facts
from glufuse.families.site import (
    LONG_AXIS,
    Form,
    Inputs,
    Shape,
    Site,
    draw_spread,
    short_shape,
    upper_bounds,
)
from glufuse.formats.store import Store
from glufuse.options import Options
from glufuse.shapes.known import Array


@dataclass(frozen=True)
class Halves:
    """Gate and value as slices of one axis of one tensor."""

    axis: int
    size: int
    gate: slice
    value: slice


@dataclass(frozen=True, eq=False)
class Elementwise(Site):
    gate: ops.Gate
    parameters: Mapping[str, float]
    inputs: tuple[ir.Value, ...]  # a gate and a value, a tensor with both halves, or a gate alone
    result: ir.Value
    dtype: ir.DataType
    gate_bias: ir.Value | None = None  # of a BiasGelu: added to the first input, ahead of the op
    gate_scale: float = 1.0  # of a ScaledSiLU: multiplies the first input, ahead of the op
    halves: Halves | None = None

    @property
    def has_value(self) -> bool:
        return len(self.inputs) == 2 or self.halves is not None

    @property
    def has_op(self) -> bool:
        """A GELU or a ReLU without a value is fused only with a projection."""
        return self.has_value or self.gate is ops.SWIGLU

    @property
    def prepares_gate(self) -> bool:
        return self.gate_bias is not None or self.gate_scale != 1

    @property
    def kind(self) -> str:
        return self.gate.kind_of(has_value=self.has_value)

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return (*self.inputs, self.gate_bias) if self.gate_bias else self.inputs

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return (self.result,)

    @property
    def _roles(self) -> tuple[str, ...]:
        return ("gate", "value") if len(self.inputs) == 2 else ("x",)

    def form(self, store: Store) -> Form:
        attributes: dict[str, int | Array] = {k: number(x) for k, x in self.parameters.items()}
        if halves := self.halves:
            attributes["axis"] = halves.axis
            for name, part in (("gate_slice", halves.gate), ("value_slice", halves.value)):
                attributes[name] = np.array(
                    [part.start, part.stop, halves.axis, part.step], np.int64
                )
            return Form(f"Packed{self.gate.name}", attributes, self._roles)
        return Form(self.gate.name if self.has_value else "Swish", attributes, self._roles)

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        inputs = list(operands)
        if self.gate_bias:
            inputs[0] = op.Add(inputs[0], inputs.pop())
        if self.gate_scale != 1:
            inputs[0] = op.Mul(inputs[0], op.number(self.gate_scale))
        return dict(zip(self._roles, inputs, strict=True))

    def needs_float32(self, facts: Facts) -> bool:
        if self.prepares_gate:  # with standard ops, which have no bfloat16 kernels either
            return self.dtype != ops.FLOAT32
        return super().needs_float32(facts)

    def plan(self, facts: Facts, options: Options) -> tiling.Plan:
        # Where gate and value may broadcast, the result has the larger shape.
        shape = upper_bounds(
            facts, self.result if len(self.inputs) == 2 else self.inputs[0], options
        )
        if shape is None or (self.halves and facts.shape(self.inputs[0]) is None):
            shape = [None, None]
        if self.halves:
            shape[self.halves.axis] = self.halves.size // 2
        return self._plan(shape, options)

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        def operand(name: str) -> ir.Value:
            if not self.halves:
                return op.widen(inputs[name])
            bounds = op.parameter(f"{name}_slice")
            return op.widen(op.Slice(inputs["x"], *(op.entry(bounds, n) for n in range(4))))

        gate_and_value = map(operand, ("gate", "value") if self.has_value else ("x",))
        return [op.narrow(self.gate.record(op, *gate_and_value))]

    def why_unprofitable(self, facts: Facts) -> str | None:
        for node in facts.between(self.operands, *self.outputs):
            for value in facts.data_inputs(node):
                if facts.through_casts(value, self.dtype) is self.inputs[0]:
                    return None
        return "its activation is also its value, so no work would be saved"

    def gelu_nodes(self, facts: Facts) -> Collection[ir.Node]:
        is_gelu = self.gate in (ops.GEGLU, ops.TANH_GEGLU)
        return facts.between(self.operands, self.result) if is_gelu else ()

    def sample_shape(self, facts: Facts) -> Shape:
        axis, length = (self.halves.axis, self.halves.size) if self.halves else (-1, LONG_AXIS)
        return short_shape(facts, self.inputs[0], axis, length) or (length,)

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        shapes = {
            value: shape[-1:] if value is self.gate_bias else shape for value in self.operands
        }
        return draw_spread(random, shapes)
