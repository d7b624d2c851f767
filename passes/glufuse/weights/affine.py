"""Recognises a value as an affine map: scale * (rows @ constant matrix) + constant bias."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, operands
from glufuse.graph.patterns import next_reader, other_operand
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.shapes.known import Array
from glufuse.weights import FORMATS
from glufuse.weights.matrix import Matrix, Product
from glufuse.weights.stored import read_weight

PRODUCTS = {op for matrix_format in FORMATS for op in matrix_format.PRODUCTS}
_STEPS = ("Add", "Div", "Mul")
# This many nodes after a product are enough for a bias and a scale or two.
_MAX_STEPS = 3
# Beyond this factor, or its reciprocal, scaling in another order might overflow or underflow.
_MAX_SCALE = 2.0**20
# A model may add a large number and subtract it again in order to round. Merging the two into one
# bias would lose that rounding.
_MAX_CANCELLATION = 256


@dataclass(frozen=True, eq=False)
class AffineMap:
    """output = scale * (input @ matrix) + bias"""

    input: ir.Value
    output: ir.Value
    matrix: Matrix
    scale: float = 1.0
    bias: Array | None = None  # float32, one for each column


def read_product(facts: Facts, node: ir.Node | None) -> AffineMap | None:
    """Returns the affine map that a node computes, or None if it is not a matrix product.

    Raises Refused for a product that cannot be fused.
    """
    if node is None or op_name(node) not in PRODUCTS or len(node.outputs) != 1:
        return None
    product = _read_in_any_format(facts, node)
    if product is None:
        return None
    x = facts.through_casts(operands(node, 1)[0])
    projection = AffineMap(x, node.outputs[0], product.matrix, product.scale)
    if product.bias is None:
        return projection
    return with_bias(facts, projection, product.bias, product.bias_scale)


def _read_in_any_format(facts: Facts, node: ir.Node) -> Product | None:
    for matrix_format in FORMATS:
        if op_name(node) not in matrix_format.PRODUCTS:
            continue
        if product := matrix_format.read_product(facts, node):
            return product
    return None


def ending_in(facts: Facts, value: ir.Value, steps: int = _MAX_STEPS) -> AffineMap | None:
    """Returns the affine map whose output is `value`, or None if there is none.

    Raises Refused if the value comes from a product that cannot be fused.
    """
    node = facts.through_casts(value).producer()
    if node is None or op_name(node) not in _STEPS:
        return read_product(facts, node)
    if not steps:
        return None
    has_constant = any(map(facts.is_constant, filter(None, node.inputs)))
    for operand in operands(node, 2):
        is_product = op_name(facts.through_casts(operand).producer()) in PRODUCTS
        if (is_product or has_constant) and (projection := ending_in(facts, operand, steps - 1)):
            return _fold_step(facts, projection, node)
    return None


def extend(facts: Facts, projection: AffineMap, claimed: Container[ir.Node]) -> AffineMap:
    """Returns the projection with the biases and scales that follow it folded in."""
    for _ in range(_MAX_STEPS):
        reader = next_reader(facts, projection.output)
        if reader is None or reader in claimed or op_name(reader) not in _STEPS:
            break
        try:
            longer = _fold_step(facts, projection, reader)
        except Refused:
            break
        if longer is None:
            break
        projection = longer
    return projection


def _fold_step(facts: Facts, projection: AffineMap, node: ir.Node) -> AffineMap | None:
    other = other_operand(facts, node, projection.output)
    if node.op_type == "Add":
        longer = with_bias(facts, projection, other)
    else:
        factor, array = facts.scalar(other), facts.constant(other)
        if factor is None or array is None or array.ndim > _min_output_rank(facts, projection):
            return None
        if not 1 / _MAX_SCALE <= abs(factor) <= _MAX_SCALE:
            return None
        if node.op_type == "Div" and facts.through_casts(operands(node, 2)[1]) is not other:
            return None
        longer = scaled(projection, factor if node.op_type == "Mul" else 1 / factor)
    return dataclasses.replace(longer, output=node.outputs[0])


def columns(projection: AffineMap, chosen: slice) -> AffineMap:
    matrix = dataclasses.replace(projection.matrix, columns=projection.matrix.columns[chosen])
    bias = None if projection.bias is None else projection.bias[chosen]
    return dataclasses.replace(projection, matrix=matrix, bias=bias)


@np.errstate(over="ignore")
def scaled(projection: AffineMap, factor: float) -> AffineMap:
    bias = None if projection.bias is None else projection.bias * np.float32(factor)
    return dataclasses.replace(projection, scale=projection.scale * factor, bias=bias)


@np.errstate(over="ignore", invalid="ignore")
def with_bias(facts: Facts, projection: AffineMap, bias: ir.Value, beta: float = 1) -> AffineMap:
    weight, N = read_weight(facts, bias, "bias"), projection.matrix.N
    raises_rank = len(weight.shape) > _min_output_rank(facts, projection)
    if raises_rank or math.prod(weight.shape[:-1]) != 1 or weight.size not in (1, N):
        raise Refused(Code.SHAPE, f"the bias '{bias.name}' is not one value for each column")
    total = np.zeros(N, np.float32) if projection.bias is None else projection.bias
    added = np.float32(beta) * weight.read().astype(np.float32).ravel()
    if (np.abs(total) > _MAX_CANCELLATION * np.maximum(np.abs(total + added), 1)).any():
        raise Refused(Code.NEAR_MISS, f"the bias '{bias.name}' cancels a large one before it")
    return dataclasses.replace(projection, bias=total + added)


def _min_output_rank(facts: Facts, projection: AffineMap) -> int:
    return len(facts.shape(projection.output) or (0,))


def _ending_in_or_none(facts: Facts, value: ir.Value) -> AffineMap | None:
    try:
        return ending_in(facts, value)
    except Refused:
        return None


def projected_width(facts: Facts, value: ir.Value) -> int | None:
    """Returns N if the value is a projection's output. N is known even where the rank is not."""
    projection = _ending_in_or_none(facts, value)
    return projection.matrix.N if projection else None


def min_rank(facts: Facts, value: ir.Value) -> int:
    shape = facts.shape(value)
    if shape is not None:
        return len(shape)
    return 0 if _ending_in_or_none(facts, value) is None else 1
