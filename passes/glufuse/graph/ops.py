"""The domains, element types and op names that several parts of the pass share."""

from __future__ import annotations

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


FLOAT32 = ir.DataType.FLOAT
FLOAT16 = ir.DataType.FLOAT16
BFLOAT16 = ir.DataType.BFLOAT16
FLOAT_TYPES = (FLOAT32, FLOAT16, BFLOAT16)

FLOAT32_MAX = float(np.finfo(np.float32).max)
# The end of a Slice that takes the rest of an axis.
SLICE_END = int(np.iinfo(np.int64).max)

# These ops round their input to 8 bits at run time, so a change in its last bit can move a value
# to the next 8-bit step.
DYNAMIC_QUANTIZERS = ("DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul")

# The ops that compute each element of their result from the same element of their inputs.
UNARY_OPS = {"Abs", "Celu", "Clip", "Cos", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish"}
UNARY_OPS |= {"Identity", "LeakyRelu", "Log", "Mish", "Neg", "Reciprocal", "Relu", "Selu", "Shrink"}
UNARY_OPS |= {"Sigmoid", "Sin", "Softplus", "Softsign", "Sqrt", "Swish", "Tanh", "ThresholdedRelu"}
UNARY_OPS |= {f"{MICROSOFT}.Gelu", f"{MICROSOFT}.QuickGelu"}
ARITHMETIC_OPS = {"Add", "Div", "Mul", "Sub"}


def type_name(dtype: ir.DataType) -> str:
    return dtype.numpy().name


def epsilon(dtype: ir.DataType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy()).eps)
