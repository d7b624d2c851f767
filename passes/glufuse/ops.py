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

KINDS = ("Swish", "SwiGLU", "ReGLU", "GeGLU", "MLP", "CumSum", "ReduceXorSum")

FLOAT32 = ir.DataType.FLOAT
FLOAT16 = ir.DataType.FLOAT16
BFLOAT16 = ir.DataType.BFLOAT16
FLOAT_TYPES = (FLOAT32, FLOAT16, BFLOAT16)

FLOAT32_MAX = float(np.finfo(np.float32).max)
GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def type_name(dtype: ir.DataType) -> str:
    return dtype.numpy().name


def epsilon(dtype: ir.DataType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy()).eps)


@dataclass(frozen=True)
class Gate:
    """One activation. It exists as `name`, `Packed<name>` and `<name>MLP...`."""

    name: str
    kind: str
    # (op, gate, value) -> result in float32, where `op` is a rewrite.bodies.Body.
    formula: Callable[[Any, ir.Value, ir.Value], ir.Value]


def swish(op: Any, x: ir.Value) -> ir.Value:
    result: ir.Value = op.Mul(x, op.Sigmoid(op.Mul(x, op.parameter("alpha"))))
    return result


def _swiglu(op: Any, gate: ir.Value, value: ir.Value) -> Any:
    return op.Mul(swish(op, gate), value)


def _clamped_swiglu(op: Any, gate: ir.Value, value: ir.Value) -> Any:
    gate = op.Clip(gate, op.number(-FLOAT32_MAX), op.parameter("gate_max"))
    value = op.Clip(value, op.parameter("value_min"), op.parameter("value_max"))
    return _swiglu(op, gate, op.Add(value, op.parameter("value_offset")))


def _reglu(op: Any, gate: ir.Value, value: ir.Value) -> Any:
    return op.Mul(op.Relu(gate), value)


def _gelu_times(op: Any, gate: ir.Value, value: ir.Value, curve: ir.Value) -> Any:
    return op.Mul(op.Mul(op.Mul(gate, op.number(0.5)), op.Add(curve, op.number(1))), value)


def _geglu(op: Any, gate: ir.Value, value: ir.Value) -> Any:
    return _gelu_times(op, gate, value, op.Erf(op.Div(gate, op.number(math.sqrt(2)))))


def _tanh_geglu(op: Any, gate: ir.Value, value: ir.Value) -> Any:
    cubic = op.Add(gate, op.Mul(op.Mul(op.Mul(gate, gate), gate), op.number(GELU_CUBIC)))
    return _gelu_times(op, gate, value, op.Tanh(op.Mul(cubic, op.number(GELU_SCALE))))


SWIGLU = Gate("SwiGLU", "SwiGLU", _swiglu)
CLAMPED_SWIGLU = Gate("ClampedSwiGLU", "SwiGLU", _clamped_swiglu)
REGLU = Gate("ReGLU", "ReGLU", _reglu)
GEGLU = Gate("GeGLU", "GeGLU", _geglu)
TANH_GEGLU = Gate("TanhGeGLU", "GeGLU", _tanh_geglu)
GATES = (SWIGLU, CLAMPED_SWIGLU, REGLU, GEGLU, TANH_GEGLU)
