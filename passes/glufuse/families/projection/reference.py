"""Float64 rules for products, lookups and normalizations. They share no code with packing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from glufuse.check import estimates, standard_ops
from glufuse.check.estimates import EPSILON, Estimate, wide
from glufuse.check.reference import Attributes
from glufuse.fusion.family import ReferenceRule
from glufuse.graph import ops
from glufuse.graph.shapes.known import Array


def _gather(a: Attributes, x: Any, indices: Array) -> Estimate:
    rows: Estimate = standard_ops.RULES["Gather"](a, x, indices)
    is_rounded = a.get("rounded_bits") == 16 and not isinstance(x, Estimate)
    return estimates.in_16_bits(rows) if is_rounded else rows


def _normalization(a: Attributes, x: Any, weights: Array) -> tuple[Estimate, ...]:
    x = wide(x)
    if a.get("axis", -1) not in (-1, x.value.ndim - 1):
        raise ValueError("it normalizes over several axes")
    mean = estimates.mean(x * x, -1, keepdims=True) + float(a.get("epsilon", 1e-5))
    factor = estimates.apply(lambda u: u**-0.5, mean)
    return (x * factor * wide(weights), factor)[: a["outputs"]]


def _layer_normalization(
    a: Attributes, x: Any, weights: Array, bias: Array | None = None
) -> tuple[Estimate, ...]:
    mean = estimates.mean(wide(x), -1, keepdims=True)
    scaled, factor = _normalization({**a, "outputs": 2}, wide(x) + mean * -1, weights)
    return (scaled if bias is None else scaled + wide(bias), mean, factor)[: a["outputs"]]


def _product(a: Attributes, x: Any, columns: Callable[[slice], Array], N: int) -> Estimate:
    x = wide(x)
    if a.get("accuracy_level") == ops.INTEGER_ACCURACY_LEVEL:
        x = estimates.quantized(x, a["row_group"])
    elif "block_size" in a:
        x = estimates.in_digits(x)
    return estimates.product(x, columns, N, is_16_bit=a.get("rounded_bits") == 16)


def _matmul(a: Attributes, x: Any, matrix: Any, bias: Array | None = None) -> Estimate:
    """Computes a MatMul, Gemm or FusedMatMul."""
    if isinstance(matrix, Estimate) or matrix.ndim > 2:
        return estimates.matmul(wide(x), wide(matrix))
    if any(a.get(name) for name in ("transA", "transBatchA", "transBatchB")):
        raise ValueError("it transposes the rows of a product")
    matrix = matrix.T if a.get("transB") else matrix
    result = _product(a, x, lambda strip: matrix[:, strip], matrix.shape[1])
    if (alpha := float(a.get("alpha", 1))) != 1:
        result *= alpha
    beta = float(a.get("beta", 1))
    return result + wide(bias) * beta if bias is not None and beta else result


def _einsum(a: Attributes, x: Any, matrix: Array) -> Estimate:
    rows, letters = a["equation"].replace(" ", "").split("->")[0].split(",")
    return _matmul({**a, "transB": letters[1] == rows[-1]}, x, matrix)


def _dequantize(
    a: Attributes,
    N: int,
    chosen: slice | Array,
    packed: Array,
    scales: Array,
    zero_points: Array | None,
) -> Array:
    """Dequantizes the `chosen` columns of MatMulNBits's weights, and returns each as a row."""
    bits = a.get("bits", 4)
    if bits not in (4, 8):
        raise ValueError(f"it holds weights of {bits} bits")

    def numbers(stored: Array) -> Array:
        rows = stored.reshape(N, -1)[chosen]
        if bits == 4 and rows.dtype == np.uint8:
            rows = np.stack([rows & 15, rows >> 4], axis=-1).reshape(len(rows), -1)
        return rows.astype(np.float64)

    scale = numbers(scales)[..., None]
    codes = numbers(packed).reshape(*scale.shape[:2], a.get("block_size", 128))
    if zero_points is None:
        codes -= 2 ** (bits - 1)
    else:
        codes -= numbers(zero_points)[:, : scale.shape[1], None]
    codes *= scale
    return codes.reshape(len(scale), -1)


def _quantized_gather(
    a: Attributes, packed: Array, indices: Array, scales: Array, zero_points: Array | None = None
) -> Estimate:
    if a.get("gather_axis", 0) % 2 or not a.get("quantize_axis", 1) % 2:
        raise ValueError("it holds a GatherBlockQuantized in another format")
    rows = _dequantize(a, len(packed), indices.ravel(), packed, scales, zero_points)
    return Estimate.rounded(rows, np.zeros_like(rows)).moved(
        lambda x: x.reshape(*indices.shape, -1)
    )


def _matmul_nbits(
    a: Attributes,
    x: Any,
    packed: Array,
    scales: Array,
    zero_points: Array | None = None,
    order: None = None,
    bias: Array | None = None,
) -> Estimate:
    K, N = a["K"], a["N"]
    if order is not None:
        raise ValueError("it holds a MatMulNBits in another format")
    noise: Any = 0.0
    if zero_points is not None and zero_points.dtype != np.uint8:
        a = {**a, "accuracy_level": 0}
        # ONNX Runtime scales a code and a float zero point separately, and then subtracts them.
        offsets = np.abs(zero_points.ravel().astype(np.float64) * scales.ravel())
        norms = np.linalg.norm(wide(x).value, axis=-1, keepdims=True)
        noise = EPSILON * norms * offsets.reshape(N, -1).max(1)

    def columns(strip: slice) -> Array:
        return _dequantize(a, N, strip, packed, scales, zero_points)[:, :K].T

    result = _product(a, x, columns, N).add_error(noise)
    return result if bias is None else result + wide(bias)


RULES: dict[str, ReferenceRule] = {
    "Einsum": _einsum,
    "Gather": _gather,
    "Gemm": _matmul,
    "LayerNormalization": _layer_normalization,
    "MatMul": _matmul,
    "RMSNormalization": _normalization,
    "SimplifiedLayerNormalization": _normalization,
    "com.microsoft.FusedMatMul": _matmul,
    "com.microsoft.GatherBlockQuantized": _quantized_gather,
    "com.microsoft.MatMulNBits": _matmul_nbits,
}
