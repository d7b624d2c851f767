"""Follows the axes of the batch and of the tokens through the ops that move or drop other axes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, optional
from glufuse.graph.shapes.symbols import ONE, Size, Symbols, permutation, product

# These keep the values of their first input.
MOVES = {"Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze"}
MOVES |= {"Transpose", "Unsqueeze"}
REDUCTIONS = {"ArgMax", "ArgMin", "ReduceL1", "ReduceL2", "ReduceLogSumExp", "ReduceMax"}
REDUCTIONS |= {"ReduceMean", "ReduceMin", "ReduceSum", "ReduceSumSquare"}
# Exporters write an end of at least this for a Slice that takes the rest of an axis.
_OPEN_END = 2**31 - 1


class TokenAxes(NamedTuple):
    """The two axes are the same one if it holds all tokens of the batch, sequence by sequence."""

    batch: int
    token: int

    def shifted(self, by: int) -> TokenAxes:
        return TokenAxes(self.batch + by, self.token + by)


class AxisRules:
    def __init__(self, facts: Facts, symbols: Symbols, batch: Size, tokens: Size) -> None:
        self._facts, self._symbols, self._batch, self._tokens = facts, symbols, batch, tokens

    def sizes(self, axes: TokenAxes) -> dict[int, Size]:
        if axes.batch == axes.token:
            return {axes.batch: self._batch * self._tokens}
        return {axes.batch: self._batch, axes.token: self._tokens}

    def after(self, node: ir.Node, source: ir.Value, axes: TokenAxes) -> TokenAxes | None:
        """Returns the axes in the result of a move or a reduction, or None if it touches them."""
        before, after = self._symbols.shape(source), self._symbols.shape(node.outputs[0])
        if before is None or after is None:
            return None
        try:
            return self._after(node, axes, before, after)
        except (LookupError, ValueError):
            return None

    def _after(
        self, node: ir.Node, axes: TokenAxes, before: Sequence[Size], after: Sequence[Size]
    ) -> TokenAxes | None:
        name, rank = op_name(node), len(before)
        if name == "Transpose":
            return TokenAxes(*map(list(permutation(node, rank)).index, axes))
        if name in ("Flatten", "Reshape"):
            return self._regrouped(axes, before, after)
        if name == "Expand":
            return axes.shifted(len(after) - rank)
        if name == "Unsqueeze":
            new = self._symbols.new_axes(node, rank)
            return TokenAxes(*([n for n in range(len(after)) if n not in new][x] for x in axes))
        touched = self._touched(node, rank)
        if not touched.isdisjoint(axes):
            return None
        if name == "Gather":
            return TokenAxes(*(x + (len(after) - rank) * (x > min(touched)) for x in axes))
        dropped = touched if len(after) < rank else ()
        return TokenAxes(*(x - sum(other < x for other in dropped) for x in axes))

    def _touched(self, node: ir.Node, rank: int) -> set[int]:
        """Returns the axes along which a node selects, joins or reduces."""
        if node.op_type in ("ArgMax", "ArgMin", "Concat", "Gather", "Split"):
            return {node.attributes.get_int("axis", 0) % rank}
        axes: Collection[int] | None
        if node.op_type == "Slice":
            axes = self._cut_axes(node)
        elif given := optional(node, 1):
            axes = self._facts.integers(given)
        else:
            axes = node.attributes.get_ints("axes")
        if axes is None or (not axes and node.op_type != "Slice"):
            return set(range(rank))
        return {axis % rank for axis in axes}

    def _cut_axes(self, node: ir.Node) -> list[int] | None:
        given = [optional(node, index) for index in range(1, 5)]
        starts, ends, axes, steps = (self._facts.integers(x) if x else None for x in given)
        if given[2] is None and starts is not None:
            axes = list(range(len(starts)))
        if axes is None or starts is None or ends is None or (given[3] and steps is None):
            return axes
        bounds = zip(axes, starts, ends, steps or [1] * len(axes), strict=True)
        return [x for x, start, end, step in bounds if start or end < _OPEN_END or step != 1]

    def _regrouped(
        self, axes: TokenAxes, before: Sequence[Size], after: Sequence[Size]
    ) -> TokenAxes | None:
        """An axis survives a Reshape if its size and the product of the sizes before it do."""

        def find(outer: Size, size: Size, first: int = 0) -> int | None:
            places = range(first, len(after))
            return next(
                (n for n in places if (product(after[:n]), after[n]) == (outer, size)), None
            )

        if axes.batch > axes.token:
            return None
        outer = product(before[: axes.batch])
        between = product(before[axes.batch + 1 : axes.token])
        batch = find(outer, self._batch)
        token = (
            None if batch is None else find(outer * self._batch * between, self._tokens, batch + 1)
        )
        if batch is not None and token is not None:
            return TokenAxes(batch, token)
        both = find(outer, self._batch * self._tokens) if between == ONE else None
        return None if both is None else TokenAxes(both, both)
