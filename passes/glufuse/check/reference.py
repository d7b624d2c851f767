"""The ops that a site can hold, in float64. It shares nothing with the matcher or the packer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from glufuse import ops
from glufuse.check import attention_reference, conv_reference, estimates
from glufuse.check.estimates import EPSILON, Estimate, wide
from glufuse.check.probes import Step
from glufuse.shapes.known import Array

# Our kernels give a scale to each 32 values, or to fewer if any of a node's blocks is smaller.
_QUANTIZED_GROUP = 32

Attributes = Mapping[str, Any]
# Takes the attributes, then the inputs: each an Estimate, a constant's array, or None.
Rule = Any


def evaluate(
    steps: Sequence[Step],
    inputs: Sequence[Array],
    results: Sequence[int],
    *,
    quantize: bool = False,
) -> Estimate:
    """The values at these indices, side by side. `quantize` rounds rows where a level allows."""
    values: list[Any] = list(inputs)
    described = [dict((*s.attributes, *s.rounding), outputs=s.outputs) for s in steps]
    group = min([_QUANTIZED_GROUP, *filter(None, (a.get("block_size") for a in described))])
    with np.errstate(all="ignore"):
        for step, attributes in zip(steps, described, strict=True):
            attributes["row_group"] = group
            if not quantize:
                attributes.pop("accuracy_level", None)
            operands = [None if index is None else values[index] for index in step.inputs]
            result = _RULES[step.op](attributes, *operands)
            values += result if isinstance(result, tuple) else [result]
    found = [wide(values[index]) for index in results]
    return Estimate(side_by_side([x.value for x in found]), side_by_side([x.noise for x in found]))


def side_by_side(arrays: Sequence[Array]) -> Array:
    """Row by row if they have the same rows, and otherwise flat."""
    if len(arrays) == 1:
        return arrays[0]
    has_rows = len({array.shape[:-1] for array in arrays}) == 1
    return np.concatenate(arrays, axis=-1 if has_rows else None)


def _sigmoid(x: Estimate) -> Estimate:
    return estimates.curve(lambda u: 1 / (1 + np.exp(-u)), x)


def _tanh(x: Estimate) -> Estimate:
    return estimates.curve(np.tanh, x)


def _swish(x: Estimate, alpha: float) -> Estimate:
    return x * _sigmoid(x * alpha)


def _gelu(x: Estimate, form: str) -> Estimate:
    if form == "tanh":
        return x * 0.5 * (_tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (estimates.erf(x * math.sqrt(0.5)) + 1)


def _biased(x: Estimate, bias: Estimate | None) -> Estimate:
    return x if bias is None else x + bias


def _reciprocal(x: Estimate) -> Estimate:
    """Of anything but a constant it is a sigmoid, which a fallback computes as one."""
    return estimates.apply(np.reciprocal, x).blurred(EPSILON * (x.noise > 0))


def _limited(choose: Callable[[Array, Array], Array], x: Estimate, y: Estimate) -> Estimate:
    value = choose(x.value, y.value)
    # As far as the margin reaches, since a value that is further from its limit can still pass it.
    steps = (estimates.MARGIN, -estimates.MARGIN)
    above, below = (choose(x.value + step * x.noise, y.value + step * y.noise) for step in steps)
    return Estimate(np.asarray(value), np.maximum(above - value, value - below) / estimates.MARGIN)


def _clip(x: Estimate, low: Estimate | None = None, high: Estimate | None = None) -> Estimate:
    x = _limited(np.maximum, x, low or Estimate.exact(-ops.FLOAT32_MAX))
    return _limited(np.minimum, x, high or Estimate.exact(ops.FLOAT32_MAX))


def _scaled_silu(a: Attributes, x: Estimate, scale: Estimate | None = None) -> Estimate:
    return _swish(x * (scale or a.get("alpha", 1.0)), 1)


def _microsoft_swiglu(a: Attributes, gate: Estimate, value: Estimate | None = None) -> Estimate:
    if value is None:
        gate, value = _pieces(gate, -1, None)
    if (limit := a.get("limit", 0)) > 0:
        gate = _clip(gate, None, Estimate.exact(limit))
        value = _clip(value, Estimate.exact(-limit), Estimate.exact(limit))
    return _swish(gate, a.get("activation_alpha", 1.0)) * (
        value + float(a.get("activation_beta", 0))
    )


def _cast(a: Attributes, x: Estimate) -> Estimate:
    """The check widens a site to float32, where its Casts change nothing."""
    if a.get("to", ops.FLOAT32) not in ops.FLOAT_TYPES:
        raise ValueError("it holds a Cast to a type without a kernel")
    return x


ELEMENTWISE: dict[str, Rule] = {
    "Add": lambda a, x, y: x + y,
    "Cast": _cast,
    "Clip": lambda a, *operands: _clip(*operands),
    "Div": lambda a, x, y: x * _reciprocal(y),
    "Erf": lambda a, x: estimates.erf(x),
    "Exp": lambda a, x: estimates.apply(np.exp, x),
    "GeGLU": lambda a, x, y: _gelu(x, a.get("approximate", "none")) * y,
    "Gelu": lambda a, x: _gelu(x, a.get("approximate", "none")),
    "Max": lambda a, *operands: functools.reduce(functools.partial(_limited, np.maximum), operands),
    "Min": lambda a, *operands: functools.reduce(functools.partial(_limited, np.minimum), operands),
    "Mul": lambda a, x, y: x * y,
    "Neg": lambda a, x: x * -1,
    "Pow": lambda a, x, y: estimates.apply(lambda u: u**y.value, x),
    "Reciprocal": lambda a, x: _reciprocal(x),
    "Relu": lambda a, x: _limited(np.maximum, x, Estimate.exact(0)),
    "Sigmoid": lambda a, x: _sigmoid(x),
    "Sub": lambda a, x, y: x + y * -1,
    "SwiGLU": lambda a, x, y: _swish(x, a.get("alpha", 1.0)) * y,
    "Swish": lambda a, x: _swish(x, a.get("alpha", 1.0)),
    "Tanh": lambda a, x: _tanh(x),
    "com.microsoft.BiasGelu": lambda a, x, bias: _gelu(x + bias, "none"),
    "com.microsoft.FastGelu": lambda a, x, bias=None: _gelu(_biased(x, bias), "tanh"),
    "com.microsoft.Gelu": lambda a, x: _gelu(x, "none"),
    "com.microsoft.QuickGelu": lambda a, x: _swish(x, a.get("alpha", 1.702)),
    "com.microsoft.ScaledSiLU": _scaled_silu,
    "com.microsoft.SwiGLU": _microsoft_swiglu,
}


def _pieces(x: Estimate, axis: int, sizes: Sequence[int] | None, count: int = 2) -> list[Estimate]:
    cuts = count if sizes is None else np.cumsum(sizes)[:-1]
    return list(map(Estimate, np.split(x.value, cuts, axis), np.split(x.noise, cuts, axis)))


def _split(a: Attributes, x: Any, sizes: Array | None = None) -> tuple[Estimate, ...]:
    given = a.get("split") if sizes is None else sizes.tolist()
    return tuple(_pieces(wide(x), a.get("axis", 0), given, a["outputs"]))


def _split_to_sequence(a: Attributes, x: Any, sizes: Array) -> list[Estimate]:
    x, axis = wide(x), a.get("axis", 0)
    count = 0 if sizes.ndim else -(-x.value.shape[axis] // int(sizes))
    return _pieces(x, axis, sizes.tolist() if sizes.ndim else [int(sizes)] * count)


def _slice(a: Attributes, x: Any, *bounds: Array | None) -> Estimate:
    starts, ends, axes, steps = (
        None if b is None else b.tolist() for b in (*bounds, None, None)[:4]
    )
    assert starts is not None and ends is not None
    cuts = [slice(None)] * wide(x).value.ndim
    for index, axis in enumerate(axes or range(len(starts))):
        cuts[axis] = slice(starts[index], ends[index], steps[index] if steps else 1)
    return wide(x).moved(lambda array: array[tuple(cuts)])


def _gather(a: Attributes, x: Any, indices: Array) -> Estimate:
    take = functools.partial(np.take, indices=indices, axis=a.get("axis", 0))
    if isinstance(x, Estimate):
        return x.moved(take)
    rows = Estimate.exact(take(x))
    return estimates.in_16_bits(rows) if a.get("rounded_bits") == 16 else rows


def _mean(a: Attributes, x: Any, axes: Array | None = None) -> Estimate:
    chosen = a["axes"] if axes is None else axes.tolist()
    return estimates.mean(wide(x), *chosen, keepdims=bool(a.get("keepdims", 1)))


def _normalization(a: Attributes, x: Any, weights: Array) -> tuple[Estimate, ...]:
    x = wide(x)
    if a.get("axis", -1) not in (-1, x.value.ndim - 1):
        raise ValueError("it normalizes over several axes")
    mean = estimates.mean(x * x, -1, keepdims=True) + float(a.get("epsilon", 1e-5))
    factor = estimates.apply(lambda u: u**-0.5, mean)
    return (x * factor * wide(weights), factor)[: a["outputs"]]


def _cumsum(a: Attributes, x: Any, given_axis: Array) -> Estimate:
    axis, order = given_axis.item(), -1 if a.get("reverse") else 1
    x = wide(x).moved(lambda array: np.moveaxis(array, axis, 0)[::order])
    if a.get("exclusive"):
        x = x.moved(lambda array: np.concatenate([np.zeros_like(array[:1]), array[:-1]]))
    return estimates.running_sum(x, 0).moved(lambda array: np.moveaxis(array[::order], 0, axis))


def _product(a: Attributes, x: Any, columns: Callable[[slice], Array], width: int) -> Estimate:
    x = wide(x)
    if a.get("accuracy_level") == ops.INTEGER_ACCURACY_LEVEL:
        x = estimates.quantized(x, a["row_group"])
    return estimates.product(x, columns, width, is_16_bit=a.get("rounded_bits") == 16)


def _matmul(a: Attributes, x: Any, matrix: Any, bias: Array | None = None) -> Estimate:
    """MatMul, Gemm and FusedMatMul."""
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
    width: int,
    chosen: slice | Array,
    packed: Array,
    scales: Array,
    zero_points: Array | None,
) -> Array:
    """Some columns of MatMulNBits's weights, each as a row."""
    bits = a.get("bits", 4)
    if bits not in (4, 8):
        raise ValueError(f"it holds weights of {bits} bits")

    def numbers(stored: Array) -> Array:
        rows = stored.reshape(width, -1)[chosen]
        if bits == 4 and rows.dtype == np.uint8:
            rows = np.stack([rows & 15, rows >> 4], axis=-1).reshape(len(rows), -1)
        return rows.astype(np.float64)

    scale = numbers(scales)[..., None]
    codes = numbers(packed).reshape(*scale.shape[:2], a.get("block_size", 128))
    codes -= (
        2 ** (bits - 1) if zero_points is None else numbers(zero_points)[:, : scale.shape[1], None]
    )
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
    depth, width = a["K"], a["N"]
    if order is not None:
        raise ValueError("it holds a MatMulNBits in another format")
    noise: Any = 0.0
    if zero_points is not None and zero_points.dtype != np.uint8:
        a = {**a, "accuracy_level": 0}
        # ONNX Runtime scales a code and a float zero point apart, and then subtracts.
        offsets = np.abs(zero_points.ravel().astype(np.float64) * scales.ravel())
        norms = np.linalg.norm(wide(x).value, axis=-1, keepdims=True)
        noise = EPSILON * norms * offsets.reshape(width, -1).max(1)

    def columns(strip: slice) -> Array:
        return _dequantize(a, width, strip, packed, scales, zero_points)[:, :depth].T

    result = _product(a, x, columns, width).blurred(noise)
    return _biased(result, None if bias is None else wide(bias))


def _on_estimates(rule: Rule) -> Rule:
    return lambda a, *operands: rule(a, *(None if x is None else wide(x) for x in operands))


_RULES: dict[str, Rule] = {
    **{name: _on_estimates(rule) for name, rule in ELEMENTWISE.items()},
    **attention_reference.RULES,
    **conv_reference.RULES,
    "CumSum": _cumsum,
    "Einsum": _einsum,
    "Gather": _gather,
    "Gemm": _matmul,
    "MatMul": _matmul,
    "RMSNormalization": _normalization,
    "ReduceMean": _mean,
    "SimplifiedLayerNormalization": _normalization,
    "Sqrt": lambda a, x: estimates.apply(np.sqrt, x),
    "SequenceAt": lambda a, sequence, position: sequence[position.item()],
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "com.microsoft.FusedMatMul": _matmul,
    "com.microsoft.GatherBlockQuantized": _quantized_gather,
    "com.microsoft.MatMulNBits": _matmul_nbits,
}
