"""Matches RMS and layer normalization, each as one op or as its formula."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from glufuse.families.projection.site import Normalization
from glufuse.graph import ops
from glufuse.graph.algebra import Algebra
from glufuse.graph.editing import op_name
from glufuse.graph.facts import CASTS, Facts, operands, optional
from glufuse.graph.refusals import Refused
from glufuse.graph.shapes.known import Array
from glufuse.weights.stored import read_weight

_OPS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
# The formula of a layer normalization ends within this many nodes of its input.
_MAX_NODES = 14
_STEPS = {*_OPS, *CASTS, "Add", "Div", "Mul", "Pow", "Reciprocal", "ReduceMean", "Sqrt", "Sub"}
DEFAULT_EPSILON = 1e-5


def ending_in(facts: Facts, value: ir.Value, K: int) -> Normalization | None:
    """Returns the float32 normalization of rows of K values that gives `value`, or None."""
    node, sizes = value.producer(), facts.shape(value)
    if node is None or not sizes or node.outputs[0] is not value:
        return None
    try:
        rule = _read_op if op_name(node) in _OPS else _read_any_formula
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


def starting_at(facts: Facts, value: ir.Value, K: int) -> Normalization | None:
    """Returns the layer normalization of `value`, with all that it can take in, or None."""
    best, seen, pending = None, set[ir.Node](), list(facts.data_readers(value))
    while pending and len(seen) < _MAX_NODES:
        node = pending.pop(0)
        if node in seen or not node.outputs or op_name(node) not in _STEPS:
            continue
        seen.add(node)
        found = ending_in(facts, node.outputs[0], K)
        gives_more = any(x.uses() or x.is_graph_output() for x in node.outputs[1:])
        if found and found.input is value and found.bias is not None and not gives_more:
            best = found
        # Past its result, only its own weights or bias may follow.
        if not best or (node.op_type not in _OPS and facts.sole_reader(node.outputs[0])):
            pending += facts.data_readers(node.outputs[0])
    return best


def _read_op(facts: Facts, node: ir.Node, rank: int, K: int) -> Normalization | None:
    x, weights = operands(node, 2)
    vector, attributes = _vector(facts, weights, K), node.attributes
    if vector is None or attributes.get_int("axis", -1) not in (-1, rank - 1):
        return None
    if attributes.get_int("stash_type", ops.FLOAT32) != ops.FLOAT32:
        return None
    epsilon = attributes.get_float("epsilon", DEFAULT_EPSILON)
    bias = None
    if node.op_type == "LayerNormalization":
        given = optional(node, 2)
        if (bias := _vector(facts, given, K) if given else np.zeros(K, np.float32)) is None:
            return None
    return Normalization(facts.through_casts(x), node.outputs[0], vector, epsilon, bias)


def _read_any_formula(facts: Facts, node: ir.Node, rank: int, K: int) -> Normalization | None:
    """Reads an RMS normalization, which is a layer normalization if its input is x - mean(x)."""
    scaled, bias = node, np.zeros(K, np.float32)
    if op_name(node) == "Add":
        value, given = sorted(operands(node, 2), key=lambda x: _is_stored(facts, x))
        producer, vector = value.producer(), _vector(facts, given, K)
        if producer is None or vector is None:
            return None
        scaled, bias = producer, vector
    found = _read_formula(facts, scaled, rank, K)
    x = _before_centering(facts, found.input, rank) if found else None
    if found is None or x is None:
        return found if scaled is node else None
    return dataclasses.replace(found, input=x, output=node.outputs[0], bias=bias)


def _is_stored(facts: Facts, value: ir.Value) -> bool:
    return facts.is_constant(facts.through_casts(value))


def _before_centering(facts: Facts, value: ir.Value, rank: int) -> ir.Value | None:
    """Returns x if `value` is x - mean(x) along the last axis."""
    node = value.producer()
    if node is None or op_name(node) != "Sub":
        return None
    x, mean = map(facts.through_casts, operands(node, 2))
    averaged = _averaged(facts, mean.producer(), rank)
    return x if averaged and facts.through_casts(averaged) is x else None


def _averaged(facts: Facts, mean: ir.Node | None, rank: int) -> ir.Value | None:
    """Returns the node's input, if it is a mean along the last axis that keeps that axis."""
    if mean is None or op_name(mean) != "ReduceMean":
        return None
    given = optional(mean, 1)
    axes = facts.integers(given) if given else list(mean.attributes.get_ints("axes", ()))
    is_last = axes in ([-1], [rank - 1]) and mean.attributes.get_int("keepdims", 1) == 1
    return operands(mean, 1)[0] if is_last else None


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
        averaged, epsilon = _averaged(facts, algebra.producer(first), rank), facts.scalar(second)
        if averaged is not None and epsilon is not None:
            return averaged, epsilon
    return None


def _vector(facts: Facts, value: ir.Value, K: int) -> Array | None:
    weight = read_weight(facts, value)
    if weight.size != K or weight.shape[-1:] != (K,):
        return None
    return weight.read().astype(np.float32).ravel()
