"""Reading a value as an affine map: rows times a constant matrix, scaled, plus a constant bias."""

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
from glufuse.weights.matrix import Matrix
from glufuse.weights.stored import read_weight

PRODUCTS = {op for matrix_format in FORMATS for op in matrix_format.PRODUCTS}
_STEPS = ("Add", "Div", "Mul")
# After the product: a bias and a scale or two.
_MAX_STEPS = 3
# Beyond this factor, or its reciprocal, scaling in another order might overflow or underflow.
_MAX_SCALE = 2.0**20
# Adding a large number and taking it away again is a way to round, which one sum would undo.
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
    """None if the node is no matrix product; a refusal if it is one that we cannot take."""
    if node is None or op_name(node) not in PRODUCTS or len(node.outputs) != 1:
        return None
    formats = (each for each in FORMATS if op_name(node) in each.PRODUCTS)
    product = next(filter(None, (each.read_product(facts, node) for each in formats)), None)
    if product is None:
        return None
    x = facts.through_casts(operands(node, 1)[0])
    projection = AffineMap(x, node.outputs[0], product.matrix, product.scale)
    if product.bias is None:
        return projection
    return with_bias(facts, projection, product.bias, product.bias_scale)


def ending_in(facts: Facts, value: ir.Value, steps: int = _MAX_STEPS) -> AffineMap | None:
    """The projection that a value is. A refusal, if a product that we cannot take leads to it."""
    node = facts.through_casts(value).producer()
    if node is None or op_name(node) not in _STEPS:
        return read_product(facts, node)
    has_constant = any(map(facts.is_constant, filter(None, node.inputs)))
    for operand in operands(node, 2) if steps else ():
        is_product = op_name(facts.through_casts(operand).producer()) in PRODUCTS
        if (is_product or has_constant) and (projection := ending_in(facts, operand, steps - 1)):
            return _step(facts, projection, node)
    return None


def extend(facts: Facts, projection: AffineMap, claimed: Container[ir.Node]) -> AffineMap:
    """Take in the biases and scales that follow it."""
    for _ in range(_MAX_STEPS):
        reader = next_reader(facts, projection.output)
        if reader is None or reader in claimed or op_name(reader) not in _STEPS:
            break
        try:
            longer = _step(facts, projection, reader)
        except Refused:
            break
        if longer is None:
            break
        projection = longer
    return projection


def _step(facts: Facts, projection: AffineMap, node: ir.Node) -> AffineMap | None:
    other = other_operand(facts, node, projection.output)
    if node.op_type == "Add":
        longer = with_bias(facts, projection, other)
    else:
        factor, array = facts.scalar(other), facts.constant(other)
        if factor is None or array is None or array.ndim > _least_rank(facts, projection):
            return None
        if not 1 / _MAX_SCALE <= abs(factor) <= _MAX_SCALE:
            return None
        if node.op_type == "Div" and facts.through_casts(operands(node, 2)[1]) is not other:
            return None
        longer = scaled(projection, factor if node.op_type == "Mul" else 1 / factor)
    return dataclasses.replace(longer, output=node.outputs[0])


@np.errstate(over="ignore")
def scaled(projection: AffineMap, factor: float) -> AffineMap:
    bias = None if projection.bias is None else projection.bias * np.float32(factor)
    return dataclasses.replace(projection, scale=projection.scale * factor, bias=bias)


@np.errstate(over="ignore", invalid="ignore")
def with_bias(facts: Facts, projection: AffineMap, bias: ir.Value, beta: float = 1) -> AffineMap:
    weight, width = read_weight(facts, bias, "bias"), projection.matrix.N
    lifts_rank = len(weight.shape) > _least_rank(facts, projection)
    if lifts_rank or math.prod(weight.shape[:-1]) != 1 or weight.size not in (1, width):
        raise Refused(Code.SHAPE, f"the bias '{bias.name}' is not one value for each column")
    total = np.zeros(width, np.float32) if projection.bias is None else projection.bias
    added = np.float32(beta) * weight.read().astype(np.float32).ravel()
    if (np.abs(total) > _MAX_CANCELLATION * np.maximum(np.abs(total + added), 1)).any():
        raise Refused(Code.NEAR_MISS, f"the bias '{bias.name}' cancels a large one before it")
    return dataclasses.replace(projection, bias=total + added)


def _least_rank(facts: Facts, projection: AffineMap) -> int:
    return len(facts.shape(projection.output) or (0,))


def _quietly(facts: Facts, value: ir.Value) -> AffineMap | None:
    try:
        return ending_in(facts, value)
    except Refused:
        return None


def projected_width(facts: Facts, value: ir.Value) -> int | None:
    """The last dimension of a projection, which is known even where its rank is not."""
    projection = _quietly(facts, value)
    return projection.matrix.N if projection else None


def least_rank(facts: Facts, value: ir.Value) -> int:
    shape = facts.shape(value)
    return len(shape) if shape is not None else int(_quietly(facts, value) is not None)
