"""Matches RMS normalization, as one op or as its formula."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from glufuse.families.projection.site import Normalization
from glufuse.graph import ops
from glufuse.graph.algebra import Algebra
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, operands, optional
from glufuse.graph.refusals import Refused
from glufuse.graph.shapes.known import Array
from glufuse.weights.stored import read_weight

_OPS = ("RMSNormalization", "SimplifiedLayerNormalization")
DEFAULT_EPSILON = 1e-5


def ending_in(facts: Facts, value: ir.Value, K: int) -> Normalization | None:
    """Returns the float32 RMS normalization of rows of K values that gives `value`, or None."""
    node, sizes = value.producer(), facts.shape(value)
    if node is None or not sizes or node.outputs[0] is not value:
        return None
    try:
        rule = _read_op if op_name(node) in _OPS else _read_formula
        found = rule(facts, node, len(sizes), K)
    except Refused:
        return None
    if found is None or not 0 <= found.epsilon < math.inf:
        return None
    # The input must have the result's rank and K itself. Otherwise the result might get its shape
    # by broadcasting with the weights or a constant.
    before = facts.shape(found.input) or ()
    fits = len(before) == len(sizes) and before[-1] == K
    return found if fits and facts.dtype(found.input) == ops.FLOAT32 else None


def _read_op(facts: Facts, node: ir.Node, rank: int, K: int) -> Normalization | None:
    x, weights = operands(node, 2)
    vector, attributes = _vector(facts, weights, K), node.attributes
    if vector is None or attributes.get_int("axis", -1) not in (-1, rank - 1):
        return None
    if attributes.get_int("stash_type", ops.FLOAT32) != ops.FLOAT32:
        return None
    epsilon = attributes.get_float("epsilon", DEFAULT_EPSILON)
    return Normalization(facts.through_casts(x), node.outputs[0], vector, epsilon)


def _read_formula(facts: Facts, node: ir.Node, rank: int, K: int) -> Normalization | None:
    """Reads x / sqrt(mean(x^2) + epsilon) * weights, in any grouping. The weights are optional."""
    algebra = Algebra(facts, ops.FLOAT32)
    product = algebra.product(node.outputs[0])
    divisors = [factor.value for factor in product.factors() if factor.inverted]
    others = [algebra.source(factor.value) for factor in product.factors() if not factor.inverted]
    root = algebra.producer(divisors[0]) if len(divisors) == 1 else None
    if root is None or op_name(root) != "Sqrt" or len(others) > 2:
        return None
    found = _mean_plus_epsilon(algebra, operands(root, 1)[0], rank)
    if found is None:
        return None
    squares, epsilon = found
    for x in others:
        if algebra.polynomial(squares, x) == {2: 1.0}:
            others.remove(x)
            vector = _vector(facts, others[0], K) if others else np.ones(K, np.float32)
            if vector is None:
                return None
            return Normalization(
                x, node.outputs[0], vector * np.float32(product.total_scale()), epsilon
            )
    return None


def _mean_plus_epsilon(
    algebra: Algebra, value: ir.Value, rank: int
) -> tuple[ir.Value, float] | None:
    """Returns (v, epsilon) if `value` is mean(v) + epsilon along the last axis, or else None."""
    facts, add = algebra.facts, algebra.producer(value)
    if add is None or op_name(add) != "Add":
        return None
    a, b = operands(add, 2)
    for first, second in ((a, b), (b, a)):
        mean, epsilon = algebra.producer(first), facts.scalar(second)
        if mean is None or op_name(mean) != "ReduceMean" or epsilon is None:
            continue
        given = optional(mean, 1)
        axes = facts.integers(given) if given else list(mean.attributes.get_ints("axes", ()))
        if axes in ([-1], [rank - 1]) and mean.attributes.get_int("keepdims", 1) == 1:
            return operands(mean, 1)[0], epsilon
    return None


def _vector(facts: Facts, value: ir.Value, K: int) -> Array | None:
    weight = read_weight(facts, value)
    if weight.size != K or weight.shape[-1:] != (K,):
        return None
    return weight.read().astype(np.float32).ravel()
