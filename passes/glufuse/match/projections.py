"""Reading a value as a projection: rows times a constant matrix, plus a constant bias."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from glufuse import ops
from glufuse.graphs import op_name
from glufuse.match.facts import CASTS, Facts, operands, optional
from glufuse.match.sites import Projection, Quantization, Refused, Weight
from glufuse.shapes.constants import stored_tensor
from glufuse.shapes.known import Array

_BLOCK_SIZES = (32, 64, 128)
_MOST_WEIGHT_STEPS = 16


def read_projection(facts: Facts, value: ir.Value) -> Projection | None:
    """None if the value is no matrix product; a refusal if it is one that we cannot take."""
    node = facts.through_casts(value).producer()
    if node is not None and op_name(node) == "Add":
        a, b = operands(node, 2)
        for product, bias in ((a, b), (b, a)):
            if projection := _read_product(facts, product):
                return with_bias(facts, projection, bias)
    return _read_product(facts, value)


def with_bias(facts: Facts, projection: Projection, bias: ir.Value, beta: float = 1) -> Projection:
    rank = len(facts.shape(projection.input) or (0,))
    weight = _weight(facts, bias, "bias")
    shape, size = weight.shape, projection.size
    if len(shape) > rank or math.prod(shape[:-1]) != 1 or math.prod(shape) not in (1, size):
        raise Refused(f"the bias '{bias.name}' is not one value for each column")
    added: Array = np.float32(beta) * weight.read().astype(np.float32).ravel()
    return dataclasses.replace(projection, bias=projection.bias + added)


def _quietly(facts: Facts, value: ir.Value) -> Projection | None:
    try:
        return read_projection(facts, value)
    except Refused:
        return None


def projected_width(facts: Facts, value: ir.Value) -> int | None:
    """The last dimension of a projection, which is known even where its rank is not."""
    projection = _quietly(facts, value)
    return projection.width if projection else None


def least_rank(facts: Facts, value: ir.Value) -> int:
    shape = facts.shape(value)
    return len(shape) if shape is not None else int(_quietly(facts, value) is not None)


def _read_product(facts: Facts, value: ir.Value) -> Projection | None:
    node = facts.through_casts(value).producer()
    rule = _RULES.get(op_name(node))
    return rule(facts, node) if node and rule else None


def _weight(facts: Facts, value: ir.Value, role: str = "weight") -> Weight:
    transposed = False
    casts: list[ir.DataType] = []
    for _ in range(_MOST_WEIGHT_STEPS):
        value = facts.through_casts(value)
        if (tensor := stored_tensor(value)) is not None:
            return Weight(value, tensor, transposed, tuple(reversed(casts)))
        node = value.producer()
        if node is None and value.is_initializer():
            raise Refused(f"the {role} '{value.name}' is an input too, so a caller can override it")
        if node is None or op_name(node) not in (*CASTS, "Transpose"):
            raise Refused(f"the {role} '{value.name}' is not a stored constant")
        if node.op_type == "Transpose":
            order = tuple(node.attributes.get_ints("perm", (1, 0)))
            if order not in ((0, 1), (1, 0)):
                raise Refused(f"the {role} '{value.name}' is not a matrix")
            transposed ^= order == (1, 0)
        elif node.op_type != "Identity":
            dtype = facts.dtype(value)
            if dtype is None or dtype not in ops.FLOAT_TYPES:
                raise Refused(f"the {role} '{value.name}' is cast to a type without a kernel")
            casts.append(dtype)
        value = operands(node, 1)[0]
    raise Refused(f"the {role} is cast or transposed too many times")


def _dense(facts: Facts, node: ir.Node, transposed: bool, scale: float = 1.0) -> Projection:
    x, matrix = operands(node, 2)
    weight = _weight(facts, matrix)
    weight = dataclasses.replace(weight, transposed=weight.transposed != transposed)
    if len(weight.shape) != 2 or 0 in weight.shape:
        raise Refused(f"the weight '{matrix.name}' is not a matrix")
    if not math.isfinite(scale):
        raise Refused(f"the scale of {node.op_type} '{node.name}' is not finite")
    depth, width = weight.shape
    return Projection(facts.through_casts(x), weight, depth, width, np.zeros(width, "f4"), scale)


def _matmul(facts: Facts, node: ir.Node) -> Projection:
    """MatMul, Gemm and FusedMatMul: each has a subset of these attributes and inputs."""
    attributes = node.attributes
    if any(attributes.get_int(name) for name in ("transA", "transBatchA", "transBatchB")):
        raise Refused(f"{node.op_type} '{node.name}' transposes its input")
    scale = attributes.get_float("alpha", 1.0)
    projection = _dense(facts, node, bool(attributes.get_int("transB")), scale)
    bias, beta = optional(node, 2), attributes.get_float("beta", 1.0)
    return with_bias(facts, projection, bias, beta) if bias and beta else projection


def _einsum(facts: Facts, node: ir.Node) -> Projection | None:
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    form = re.fullmatch(r"((?:\.\.\.)?\w*)(\w),(\w)(\w)->\1(\w)", equation)
    if form is None or facts.shape(operands(node, 1)[0]) is None:
        return None
    rows, depth, first, second, width = form.groups()
    letters = rows.replace(".", "") + depth + width
    if len(set(letters)) != len(letters) or {first, second} != {depth, width}:
        return None
    projection = _dense(facts, node, first == width)
    # Unlike MatMul, Einsum broadcasts the dimension that it sums over.
    return projection if (facts.shape(projection.input) or (0,))[-1] == projection.depth else None


def _matmul_nbits(facts: Facts, node: ir.Node) -> Projection:
    x, packed, scales = operands(node, 3)
    zero_points, bias = optional(node, 3), optional(node, 5)
    bits, block_size, level, depth, width = (
        node.attributes.get_int(name, default)
        for name, default in (
            ("bits", 4),
            ("block_size", 0),
            ("accuracy_level", 0),
            ("K", 0),
            ("N", 0),
        )
    )
    if bits != 4:
        raise Refused(f"its weights have {bits} bits, not 4")
    if block_size not in _BLOCK_SIZES:
        raise Refused(f"its quantization blocks hold {block_size} weights, not 32, 64 or 128")
    if optional(node, 4):
        raise Refused("its weights are reordered by g_idx")
    if node.attributes.get_int("weight_prepacked") or not 0 <= level <= 4:
        raise Refused("its weights are in a layout or at a level that is not MatMulNBits's own")
    weight = _weight(facts, packed)
    zeros = _weight(facts, zero_points) if zero_points else None
    parts = Quantization(block_size, level, _weight(facts, scales), zeros)
    if parts.zero_points and parts.zero_points.tensor.dtype != ir.DataType.UINT8:
        raise Refused("its zero points are not packed integers")
    if facts.dtype(x) == ops.BFLOAT16:
        raise Refused("its 4-bit projections compute in bfloat16")
    blocks = -(-depth // block_size)
    counts = [blocks * block_size // 2, blocks, -(-blocks // 2)]
    stored = filter(None, (weight, parts.scales, parts.zero_points))
    sizes = zip(stored, counts, strict=False)
    if min(depth, width) < 1 or any(math.prod(w.shape) != width * count for w, count in sizes):
        raise Refused(f"the tensors of MatMulNBits '{node.name}' do not have the sizes it states")
    projection = Projection(
        facts.through_casts(x), weight, depth, width, np.zeros(width, "f4"), quantization=parts
    )
    return with_bias(facts, projection, bias) if bias else projection


_RULES: dict[str, Callable[[Facts, ir.Node], Projection | None]] = {
    "MatMul": _matmul,
    "Gemm": _matmul,
    "com.microsoft.FusedMatMul": _matmul,
    "Einsum": _einsum,
    "com.microsoft.MatMulNBits": _matmul_nbits,
}
