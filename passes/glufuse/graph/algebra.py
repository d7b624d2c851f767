"""Reading a subgraph as algebra, so that one rule serves every grouping and operand order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import CASTS, Facts, operands

# No spelling of an activation is this deep. The limit keeps long chains of Muls from costing more.
_MAX_DEPTH = 10
_MAX_DEGREE = 3
# For each op of a product tree, whether each of its inputs is a divisor.
_INVERTED_INPUTS = {"Mul": (False, False), "Div": (False, True), "Reciprocal": (True,)}

Polynomial = dict[int, float]  # degree -> coefficient


@dataclass(frozen=True, eq=False)
class Term:
    """A node of a product tree.

    It is `scale` times the product of its `parts`, or a single factor if `parts` is None.
    """

    value: ir.Value
    inverted: bool = False
    scale: float = 1.0
    parts: tuple[Term, ...] | None = None

    def factors(self) -> list[Term]:
        return [self] if self.parts is None else [f for part in self.parts for f in part.factors()]

    def total_scale(self) -> float:
        scale = self.scale
        for part in self.parts or ():
            scale *= part.total_scale()
        return scale

    def depth(self) -> int:
        return max((1 + part.depth() for part in self.parts or ()), default=0)

    def pruned(self, depth: int) -> Term:
        """Returns the same tree, with each subtree at this depth as one factor."""
        if not self.parts or not self.factors():
            return self
        if depth == 0:
            return Term(self.value, self.inverted)
        parts = tuple(part.pruned(depth - 1) for part in self.parts)
        return Term(self.value, self.inverted, self.scale, parts)

    def isolate(self, kept: list[Term]) -> Term:
        """Returns the same tree, with each largest subtree that lacks `kept` as one factor."""
        factors = self.factors()
        if self.parts is None or not factors:
            return self
        if not any(factor in kept for factor in factors):
            return Term(self.value, self.inverted)
        parts = tuple(part.isolate(kept) for part in self.parts)
        return Term(self.value, self.inverted, self.scale, parts)


class Algebra:
    """Reads the arithmetic of a site of type `dtype`. A 16-bit site may compute in float32."""

    def __init__(self, facts: Facts, dtype: ir.DataType) -> None:
        self.facts, self.dtype = facts, dtype
        # This allows for two roundings in a 16-bit type. In float32 it also allows for a constant
        # that was written with seven digits.
        self._tolerance = ops.epsilon(dtype) * (1.01 if dtype.itemsize == 2 else 4)

    def close(self, actual: float, exact: float) -> bool:
        return abs(actual - exact) <= self._tolerance * abs(exact)

    def source(self, value: ir.Value) -> ir.Value:
        return self.facts.through_casts(value, self.dtype)

    def _recasts(self, node: ir.Node) -> bool:
        if op_name(node) not in CASTS:
            return False
        allowed = (self.dtype, ops.FLOAT32) if self.dtype.itemsize == 2 else (self.dtype,)
        ends = (operands(node, 1)[0], node.outputs[0])
        return all(self.facts.dtype(end) in allowed for end in ends)

    def producer(self, value: ir.Value) -> ir.Node | None:
        """The node that computes a value, behind any Casts between the site's two types."""
        node = value.producer()
        for _ in range(_MAX_DEPTH):
            if node is None or not self._recasts(node):
                break
            node = operands(node, 1)[0].producer()
        return node

    def products(self, value: ir.Value) -> Iterator[Term]:
        """Yields the whole product tree of a value, and then ever shallower versions of it.

        The deeper factors may belong to another site.
        """
        tree = self.product(value)
        yield tree
        for depth in range(tree.depth() - 1, 1, -1):
            yield tree.pruned(depth)

    def product(self, value: ir.Value, inverted: bool = False, depth: int = 0) -> Term:
        """Flatten a tree of single-use Mul and Div nodes."""
        scalar = self.facts.scalar(value)
        if scalar is not None and not (inverted and scalar == 0):
            return Term(value, inverted, 1 / scalar if inverted else scalar, ())
        node = value.producer()
        if node is None or depth == _MAX_DEPTH or (depth and not self.facts.sole_reader(value)):
            return Term(value, inverted)
        flips = (False,) if self._recasts(node) else _INVERTED_INPUTS.get(op_name(node), ())
        if not flips:
            return Term(value, inverted)
        inputs = zip(operands(node, len(flips)), flips, strict=True)
        parts = tuple(self.product(part, inverted != flip, depth + 1) for part, flip in inputs)
        return Term(value, inverted, 1.0, parts)

    def offset_curve(self, value: ir.Value) -> tuple[float, ir.Node] | None:
        """Reads a value as c + c * f(...), and returns c and the node f, or else None."""
        node = self.producer(value)
        if node is None or op_name(node) != "Add":
            return None
        a, b = operands(node, 2)
        for constant, other in ((a, b), (b, a)):
            offset, term = self.facts.scalar(constant), self.product(other)
            factors = term.factors()
            if offset == term.total_scale() and len(factors) == 1 and not factors[0].inverted:
                curve = self.producer(factors[0].value)
                return (term.total_scale(), curve) if curve else None
        return None

    def polynomial(self, value: ir.Value, x: ir.Value, depth: int = 0) -> Polynomial | None:
        """Returns a value as a polynomial in x, or None if it is not one of a low degree."""
        if self.source(value) is x:
            return {1: 1.0}
        if (scalar := self.facts.scalar(value)) is not None:
            return {0: scalar}
        node = value.producer()
        if node is None or depth == _MAX_DEPTH:
            return None
        arity = 1 if self._recasts(node) else _ARITY.get(op_name(node), 0)
        terms = []
        for operand in operands(node, arity):
            if (term := self.polynomial(operand, x, depth + 1)) is None:
                return None
            terms.append(term)
        result = _combine(op_name(node), terms) if terms else None
        return result if result and max(result) <= _MAX_DEGREE else None

    def leaves(self, value: ir.Value, x: ir.Value, depth: int = 0) -> Iterator[ir.Value]:
        """Yields the values from which `value` is computed by arithmetic alone, stopping at x."""
        node = self.producer(value)
        arity = _ARITY.get(op_name(node), 0)
        if self.source(value) is x or node is None or not arity or depth == _MAX_DEPTH // 2:
            yield self.source(value)
            return
        for operand in operands(node, arity):
            yield from self.leaves(operand, x, depth + 1)


_ARITY = {"Add": 2, "Div": 2, "Mul": 2, "Neg": 1, "Pow": 2, "Sub": 2}


def scaled(polynomial: Polynomial, factor: float) -> Polynomial:
    return {degree: factor * coefficient for degree, coefficient in polynomial.items()}


def _add(a: Polynomial | None, b: Polynomial) -> Polynomial | None:
    # Terms that cancel on paper need not cancel in floating point.
    if a is None or any(a[degree] * b[degree] < 0 for degree in a.keys() & b.keys()):
        return None
    return {degree: a.get(degree, 0) + b.get(degree, 0) for degree in a.keys() | b.keys()}


def _multiply(a: Polynomial | None, b: Polynomial) -> Polynomial | None:
    if a is None:
        return None
    result: Polynomial | None = {}
    for degree, coefficient in a.items():
        result = _add(result, {degree + other: coefficient * c for other, c in b.items()})
    return result


def _combine(op: str, terms: list[Polynomial]) -> Polynomial | None:
    if len(terms) == 1:
        return scaled(terms[0], -1) if op == "Neg" else terms[0]
    a, b = terms
    if op in ("Add", "Sub"):
        return _add(a, b if op == "Add" else scaled(b, -1))
    if op == "Mul":
        return _multiply(a, b)
    if b.keys() != {0} or b[0] == 0:
        return None
    if op == "Div":
        return scaled(a, 1 / b[0])
    square = _multiply(a, a)
    return {1.0: a, 2.0: square, 3.0: _multiply(square, a)}.get(b[0])
