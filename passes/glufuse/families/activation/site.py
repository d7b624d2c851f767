"""The site of an activation or a GLU."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.families.activation import checking, table
from glufuse.families.activation.plan import plan_activation
from glufuse.fusion.options import Options
from glufuse.fusion.probe import Probe
from glufuse.fusion.site import (
    LONG_AXIS,
    Attribute,
    Inputs,
    NodeSpec,
    Sample,
    Shape,
    Site,
    draw_spread,
    short_shape,
    upper_bounds,
)
from glufuse.graph import ops
from glufuse.graph.body import Body, number
from glufuse.graph.facts import Facts
from glufuse.graph.refusals import Refusal
from glufuse.graph.shapes.known import Array
from glufuse.session_options import Effect
from glufuse.weights.store import Store
from glufuse.workspace.plan import Plan


@dataclass(frozen=True)
class Halves:
    """Gate and value as slices of one axis of one tensor."""

    axis: int
    size: int
    gate: slice
    value: slice


@dataclass(frozen=True, eq=False)
class ActivationSite(Site):
    function: table.Activation
    parameters: Mapping[str, float]
    inputs: tuple[ir.Value, ...]  # a gate and a value, a tensor with both halves, or a gate alone
    result: ir.Value
    dtype: ir.DataType
    # A BiasGelu's bias is added to the first input, ahead of the fused op.
    gate_bias: ir.Value | None = None
    # A ScaledSiLU's scale multiplies the first input, ahead of the fused op.
    gate_scale: float = 1.0
    halves: Halves | None = None

    @property
    def has_value(self) -> bool:
        return len(self.inputs) == 2 or self.halves is not None

    @property
    def has_op(self) -> bool:
        """Of the ungated activations, only Swish is faster as a fused node of its own."""
        return self.has_value or self.function is table.SWISH

    @property
    def prepares_gate(self) -> bool:
        return self.gate_bias is not None or self.gate_scale != 1

    @property
    def kind(self) -> str:
        return self.function.kind_of(has_value=self.has_value)

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return (*self.inputs, self.gate_bias) if self.gate_bias else self.inputs

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return (self.result,)

    @property
    def _roles(self) -> tuple[str, ...]:
        return ("gate", "value") if len(self.inputs) == 2 else ("x",)

    @property
    def attributes(self) -> dict[str, Attribute]:
        if self.function.has_float_attributes:
            return {name: float(value) for name, value in self.parameters.items()}
        return {name: number(value) for name, value in self.parameters.items()}

    def supersedes(self, refusal: Refusal) -> bool:
        """A fused Swish keeps refusals of other kinds, which say why it is not part of a GLU."""
        return self.kind != "Swish" or refusal.kind == "Swish"

    def spec(self, store: Store) -> NodeSpec:
        attributes, name = self.attributes, self.function.glu if self.has_value else "Swish"
        if halves := self.halves:
            attributes["axis"] = halves.axis
            for role, part in (("gate_slice", halves.gate), ("value_slice", halves.value)):
                bounds = [part.start, part.stop, halves.axis, part.step]
                attributes[role] = np.array(bounds, np.int64)
        return NodeSpec(f"{'Packed' if halves else ''}{name}", attributes, self._roles)

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        inputs = list(operands)
        if self.gate_bias:
            inputs[0] = op.Add(inputs[0], inputs.pop())
        if self.gate_scale != 1:
            inputs[0] = op.Mul(inputs[0], op.number(self.gate_scale))
        return dict(zip(self._roles, inputs, strict=True))

    def needs_float32(self, facts: Facts) -> bool:
        # The gate's bias and scale are applied by standard ops, which have no bfloat16 kernels.
        if self.prepares_gate:
            return self.dtype != ops.FLOAT32
        return super().needs_float32(facts)

    def plan(self, facts: Facts, options: Options) -> Plan:
        # Where gate and value may broadcast, the result has the larger shape.
        shape = upper_bounds(
            facts, self.result if len(self.inputs) == 2 else self.inputs[0], options
        )
        if shape is None or (self.halves and facts.shape(self.inputs[0]) is None):
            shape = [None, None]
        if self.halves:
            shape[self.halves.axis] = self.halves.size // 2
        return plan_activation(self._request(shape, options))

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        def operand(name: str) -> ir.Value:
            if not self.halves:
                return op.widen(inputs[name])
            bounds = op.parameter(f"{name}_slice")
            return op.widen(op.Slice(inputs["x"], *(op.entry(bounds, n) for n in range(4))))

        gate_and_value = map(operand, ("gate", "value") if self.has_value else ("x",))
        return [op.narrow(self.function.record(op, *gate_and_value))]

    def why_unprofitable(self, facts: Facts) -> str | None:
        for node in facts.between(self.operands, *self.outputs):
            for value in facts.data_inputs(node):
                if facts.through_casts(value, self.dtype) is self.inputs[0]:
                    return None
        return "its activation is also its value, so no work would be saved"

    @property
    def check_key(self) -> object:
        return self.gate_scale

    def exact_constants(self, facts: Facts) -> Mapping[ir.Value, float]:
        if self.function not in (table.GELU, table.TANH_GELU):
            return {}
        return checking.gelu_constants(facts, facts.between(self.operands, self.result), self.dtype)

    def derived_operand(self, facts: Facts) -> ir.Value | None:
        is_derived = len(self.inputs) == 2 and checking.value_follows_gate(facts, *self.inputs)
        return self.inputs[1] if is_derived else None

    def shortened(self, spec: NodeSpec, probe: Probe) -> Sample:
        shorter = checking.shorten_axis(self.halves.size, spec, probe) if self.halves else None
        if self.halves is None or shorter is None:
            return Sample(self, spec, probe)
        halves = dataclasses.replace(self.halves, size=shorter.size)
        return Sample(dataclasses.replace(self, halves=halves), shorter.spec, shorter.probe)

    def with_infinities(self, arrays: list[Array]) -> list[Array]:
        gate = arrays[0].copy()
        gate.flat[0::6], gate.flat[3::6] = np.inf, -np.inf
        return [gate, *arrays[1:]]

    def sample_shape(self, facts: Facts) -> Shape:
        axis, length = (self.halves.axis, self.halves.size) if self.halves else (-1, LONG_AXIS)
        return short_shape(facts, self.inputs[0], axis, length) or (length,)

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        shapes = {
            value: shape[-1:] if value is self.gate_bias else shape for value in self.operands
        }
        return draw_spread(random, shapes)


def epilogue_attributes(site: ActivationSite | None) -> dict[str, Attribute]:
    """Returns the attributes with which another family's node applies this activation."""
    if site is None:
        return {"activation": table.NO_ACTIVATION}
    return {"activation": site.function.name, **site.attributes}


def ignores_gelu_approximation(node: ir.Node, effect: Effect) -> bool:
    """Whether a node with `epilogue_attributes` keeps exact GELU in a session that approximates."""
    is_gelu = node.attributes.get_string("activation") == table.GELU.name
    return is_gelu and effect is Effect.APPROXIMATE_GELU
