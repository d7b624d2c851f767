"""The table of activations, which GLUs, projections and convolutions all read.

The C++ library has the same table, and a test checks that the two agree.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.body import Body, float_reference

GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715
# The value of the attribute `activation` on a node that has none.
NO_ACTIVATION = "none"

# Records a function of one tensor, in ops of opset 11.
Formula = Callable[[Body, ir.Value], ir.Value]


@dataclass(frozen=True)
class Activation:
    name: str  # the value of the attribute `activation`
    formula: Formula
    parameters: tuple[str, ...] = ()  # the attributes that the formulas read
    # If it can gate a GLU, the fused ops are `<glu>` and `Packed<glu>`, and their sites have the
    # kind `kind`.
    glu: str | None = None
    kind: str | None = None
    value_formula: Formula | None = None  # what such a GLU applies to its value
    live_buffers: int = 6  # the buffers that the workspace model counts for a 16-bit GLU
    # Whether it takes ONNX Runtime no longer than any other elementwise pass over the values.
    is_cheap: bool = False
    # Whether its parameters are plain float attributes, as ONNX's op needs them, and not tensors.
    has_float_attributes: bool = False

    def kind_of(self, *, has_value: bool) -> str:
        if self is SWISH and not has_value:
            return "Swish"
        return self.kind or self.name

    def record(self, op: Body, gate: ir.Value, value: ir.Value | None = None) -> ir.Value:
        result = self.formula(op, gate)
        if value is None:
            return result
        return op.Mul(result, self.value_formula(op, value) if self.value_formula else value)


def _swish(op: Body, x: ir.Value) -> ir.Value:
    return op.Mul(x, op.Sigmoid(op.Mul(x, op.parameter("alpha"))))


def _clamped_swish(op: Body, x: ir.Value) -> ir.Value:
    return _swish(op, op.Clip(x, op.number(-ops.FLOAT32_MAX), op.parameter("gate_max")))


def _clamped_value(op: Body, x: ir.Value) -> ir.Value:
    clamped = op.Clip(x, op.parameter("value_min"), op.parameter("value_max"))
    return op.Add(clamped, op.parameter("value_offset"))


def _gelu_of(op: Body, x: ir.Value, curve: ir.Value) -> ir.Value:
    return op.Mul(op.Mul(x, op.number(0.5)), op.Add(curve, op.number(1)))


def _gelu(op: Body, x: ir.Value) -> ir.Value:
    return _gelu_of(op, x, op.Erf(op.Div(x, op.number(math.sqrt(2)))))


def _tanh_gelu(op: Body, x: ir.Value) -> ir.Value:
    cubic = op.Add(x, op.Mul(op.Pow(x, op.number(3)), op.number(GELU_CUBIC)))
    return _gelu_of(op, x, op.Tanh(op.Mul(cubic, op.number(GELU_SCALE))))


def _clip(op: Body, x: ir.Value) -> ir.Value:
    return op.Clip(x, op.parameter("low"), op.parameter("high"))


def _hard_swish(op: Body, x: ir.Value) -> ir.Value:
    return op.Mul(x, op.HardSigmoid(x, alpha=1 / 6, beta=0.5))


def _leaky_relu(op: Body, x: ir.Value) -> ir.Value:
    return op.LeakyRelu(x, alpha=float_reference("alpha"))


def _hard_sigmoid(op: Body, x: ir.Value) -> ir.Value:
    return op.HardSigmoid(x, alpha=float_reference("alpha"), beta=float_reference("beta"))


ACTIVATIONS = (
    SWISH := Activation("Swish", _swish, ("alpha",), glu="SwiGLU", kind="SwiGLU"),
    CLAMPED_SWISH := Activation(
        "ClampedSwish",
        _clamped_swish,
        ("alpha", "gate_max", "value_min", "value_max", "value_offset"),
        glu="ClampedSwiGLU",
        kind="SwiGLU",
        value_formula=_clamped_value,
    ),
    RELU := Activation("ReLU", lambda op, x: op.Relu(x), glu="ReGLU", kind="ReGLU", is_cheap=True),
    GELU := Activation("GELU", _gelu, glu="GeGLU", kind="GeGLU", live_buffers=4),
    TANH_GELU := Activation("TanhGELU", _tanh_gelu, glu="TanhGeGLU", kind="GeGLU", live_buffers=4),
    CLIP := Activation("Clip", _clip, ("low", "high"), is_cheap=True),
    HARD_SWISH := Activation("HardSwish", _hard_swish, is_cheap=True),
    SIGMOID := Activation("Sigmoid", lambda op, x: op.Sigmoid(x), is_cheap=True),
    LEAKY_RELU := Activation(
        "LeakyReLU", _leaky_relu, ("alpha",), is_cheap=True, has_float_attributes=True
    ),
    HARD_SIGMOID := Activation(
        "HardSigmoid", _hard_sigmoid, ("alpha", "beta"), is_cheap=True, has_float_attributes=True
    ),
)
