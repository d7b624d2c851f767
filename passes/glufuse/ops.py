"""The table of ops. plugin/ops/gates.h has the same gates, and docs/ops.md describes them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

DOMAIN = "glufuse"
VERSION = 1
MICROSOFT = "com.microsoft"
BLOCKED_LAYOUT = "com.microsoft.nchwc"
OLDEST_OPSET = 11
# At this level of MatMulNBits, activations are quantized to 8 bits.
INTEGER_ACCURACY_LEVEL = 4
INT16_PRECISION = "int16"

KINDS = (
    "Swish",
    "SwiGLU",
    "ReGLU",
    "GeGLU",
    "MLP",
    "Linear",
    "CumSum",
    "ReduceXorSum",
    "Attention",
    "Conv",
)

FLOAT32 = ir.DataType.FLOAT
FLOAT16 = ir.DataType.FLOAT16
BFLOAT16 = ir.DataType.BFLOAT16
FLOAT_TYPES = (FLOAT32, FLOAT16, BFLOAT16)

FLOAT32_MAX = float(np.finfo(np.float32).max)
GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def type_name(dtype: ir.DataType) -> str:
    return dtype.numpy().name


def convolves(op_type: str) -> bool:
    return op_type.startswith("Convolution")


def pools(op_type: str) -> bool:
    return op_type.endswith("Pooling")


def epsilon(dtype: ir.DataType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy()).eps)


# Records nodes on a body.Body.
Formula = Callable[[Any, ir.Value], ir.Value]


@dataclass(frozen=True)
class Gate:
    """One activation. It exists as `name`, as `Packed<name>`, and in Linear and the MLPs."""

    name: str
    kind: str
    code: int  # of the attribute `activation`
    activate: Formula
    shape_value: Formula | None = None

    @property
    def needs_value(self) -> bool:
        return self.shape_value is not None

    def kind_of(self, *, has_value: bool) -> str:
        return "Swish" if self is SWIGLU and not has_value else self.kind

    def record(self, op: Any, gate: ir.Value, value: ir.Value | None = None) -> ir.Value:
        result = self.activate(op, gate)
        if value is not None:
            result = op.Mul(result, self.shape_value(op, value) if self.shape_value else value)
        return result


def swish(op: Any, x: ir.Value) -> Any:
    return op.Mul(x, op.Sigmoid(op.Mul(x, op.parameter("alpha"))))


def _clamped_swish(op: Any, x: ir.Value) -> Any:
    return swish(op, op.Clip(x, op.number(-FLOAT32_MAX), op.parameter("gate_max")))


def _clamped_value(op: Any, x: ir.Value) -> Any:
    clamped = op.Clip(x, op.parameter("value_min"), op.parameter("value_max"))
    return op.Add(clamped, op.parameter("value_offset"))


def _gelu_of(op: Any, x: ir.Value, curve: ir.Value) -> Any:
    return op.Mul(op.Mul(x, op.number(0.5)), op.Add(curve, op.number(1)))


def _gelu(op: Any, x: ir.Value) -> Any:
    return _gelu_of(op, x, op.Erf(op.Div(x, op.number(math.sqrt(2)))))


def _tanh_gelu(op: Any, x: ir.Value) -> Any:
    cubic = op.Add(x, op.Mul(op.Pow(x, op.number(3)), op.number(GELU_CUBIC)))
    return _gelu_of(op, x, op.Tanh(op.Mul(cubic, op.number(GELU_SCALE))))


SWIGLU = Gate("SwiGLU", "SwiGLU", 1, swish)
CLAMPED_SWIGLU = Gate("ClampedSwiGLU", "SwiGLU", 2, _clamped_swish, _clamped_value)
REGLU = Gate("ReGLU", "ReGLU", 3, lambda op, x: op.Relu(x))
GEGLU = Gate("GeGLU", "GeGLU", 4, _gelu)
TANH_GEGLU = Gate("TanhGeGLU", "GeGLU", 5, _tanh_gelu)
GATES = (SWIGLU, CLAMPED_SWIGLU, REGLU, GEGLU, TANH_GEGLU)
# A node that chooses its activation has them all, since its function reads them all.
GATE_PARAMETERS = dict.fromkeys(
    ("alpha", "gate_max", "value_min", "value_max", "value_offset"), 0.0
)
