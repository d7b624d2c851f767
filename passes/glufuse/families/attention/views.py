"""Traces a tensor through the nodes that only move, repeat or scale it.

Each axis on the way is described by the source's axes that make it up. A Reshape is followed only
if it is proved to regroup whole axes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from glufuse.families.attention.heads import REPEAT, Group
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import CASTS, Facts, optional
from glufuse.graph.shapes.symbols import INFERRED, ONE, Size, permutation, product

MOVES = frozenset({*CASTS, "Concat", "Reshape", "Transpose"})
REPEATS = frozenset({"Expand", "Unsqueeze"})
SCALES = frozenset({"Div", "Mul"})
_MAX_STEPS = 16


@dataclass
class View:
    """A tensor that equals scale * Transpose(source, axes), with each head repeated."""

    source: ir.Value
    axes: Sequence[int] = ()
    repeats: int = 1
    scale: float = 1.0
    # Each value after the source, in graph order, with the source's axes in each of its own.
    groups: dict[ir.Value, Sequence[Group]] = field(default_factory=dict)
    # The source's axes that an Expand broadcasts if they are 1, each with its target size.
    expanded: dict[int, Size] = field(default_factory=dict)


def scaled_input(facts: Facts, node: ir.Node) -> tuple[ir.Value, float] | None:
    """Returns (x, factor) if the node multiplies or divides x by a constant scalar."""
    if op_name(node) not in SCALES or len(node.inputs) != 2:
        return None
    orders = [node.inputs, node.inputs[::-1]] if node.op_type == "Mul" else [node.inputs]
    for x, other in orders:
        number = facts.scalar(other) if other else None
        if x and other and number and math.isfinite(number):
            raises_rank = len(facts.shape(other) or ()) > len(facts.symbols.shape(x) or ())
            return None if raises_rank else (x, number if node.op_type == "Mul" else 1 / number)
    return None


def keeps_values(facts: Facts, node: ir.Node, dtype: ir.DataType) -> bool:
    """Whether a node is a copy, or a Cast between a site's type and float32."""
    source = optional(node, 0)
    is_copy = op_name(node) in CASTS or (op_name(node) == "Concat" and len(node.inputs) == 1)
    types = {source and facts.dtype(source), facts.dtype(node.outputs[0])}
    return is_copy and types <= {dtype, ops.FLOAT32}


class Viewer:
    """Finds the views before or after a value.

    With `ignores_shape_readers`, it also passes through values that a Shape reads.
    """

    def __init__(self, facts: Facts, dtype: ir.DataType, *, ignores_shape_readers: bool) -> None:
        self._facts, self._dtype, self._symbols = facts, dtype, facts.symbols
        self._readers = facts.data_readers if ignores_shape_readers else facts.readers

    def upstream(self, value: ir.Value, reader: ir.Node, kinds: Collection[str]) -> Iterator[View]:
        """Yields the views that equal `value`, from the furthest source to the value itself."""
        nodes: list[ir.Node] = []
        sources = [value]
        while len(nodes) < _MAX_STEPS and (node := sources[-1].producer()):
            is_own = self._readers(sources[-1]) == [nodes[-1] if nodes else reader]
            if not is_own or sources[-1].is_graph_output() or node.graph is not reader.graph:
                break
            if op_name(node) not in kinds or (source := self._moved_input(node)) is None:
                break
            nodes.append(node)
            sources.append(source)
        for count in range(len(nodes), -1, -1):
            source = self._facts.through_casts(sources[count])
            if view := self._follow(source, nodes[:count][::-1]):
                yield view

    def downstream(self, value: ir.Value) -> Iterator[View]:
        """Yields the views of `value` that end in a Transpose, the furthest first."""
        nodes: list[ir.Node] = []
        last = value
        while len(nodes) < _MAX_STEPS and not last.is_graph_output():
            readers = self._readers(last)
            if len(readers) != 1 or (node := readers[0]).graph is not value.graph:
                break
            if op_name(node) not in MOVES or self._moved_input(node) is not last:
                break
            nodes.append(node)
            last = node.outputs[0]
        for count in range(len(nodes), 0, -1):
            is_end = nodes[count - 1].op_type == "Transpose"
            if is_end and (view := self._follow(value, nodes[:count])):
                yield view

    def _moved_input(self, node: ir.Node) -> ir.Value | None:
        if op_name(node) in SCALES:
            return (scaled_input(self._facts, node) or [None])[0]
        is_copy = op_name(node) in (*CASTS, "Concat")
        if is_copy and not keeps_values(self._facts, node, self._dtype):
            return None
        return optional(node, 0)

    def _follow(self, source: ir.Value, nodes: Sequence[ir.Node]) -> View | None:
        shape = self._symbols.shape(source)
        if shape is None:
            return None
        view, sizes = View(source), dict(enumerate(shape))
        groups: list[Group] = [(axis,) for axis in sizes]
        try:
            for node in nodes:
                groups = view.groups[node.outputs[0]] = self._step(node, groups, sizes, view)
            view.axes = _axes_of(groups, len(shape))
        except (LookupError, ValueError):
            return None
        return view

    def _step(
        self, node: ir.Node, groups: Sequence[Group], sizes: dict[int, Size], view: View
    ) -> list[Group]:
        result = list(groups)
        if scaled := scaled_input(self._facts, node):
            view.scale *= scaled[1]
        elif node.op_type == "Transpose":
            result = [groups[axis] for axis in permutation(node, len(groups))]
        elif node.op_type == "Unsqueeze":
            for axis in self._symbols.new_axes(node, len(groups)):
                result.insert(axis, ())
        elif node.op_type == "Expand":
            result = self._expand(node, groups, sizes, view)
        elif node.op_type == "Reshape":
            result = self._regroup(node, groups, sizes)
        return result

    def _target(self, node: ir.Node) -> tuple[Sequence[Size], Sequence[Size]]:
        """Returns the target shape of a Reshape or Expand, and the shape of its output."""
        given = optional(node, 1)
        target = self._symbols.elements(given) if given else None
        shape = self._symbols.shape(node.outputs[0])
        if target is None or shape is None:
            raise LookupError
        return target, shape

    def _expand(
        self, node: ir.Node, groups: Sequence[Group], sizes: dict[int, Size], view: View
    ) -> list[Group]:
        target, shape = self._target(node)
        wanted = [ONE] * (len(shape) - len(target)) + list(target)
        result = []
        for group, asked, size in zip(groups, wanted, shape, strict=True):
            before = product(sizes[axis] for axis in group)
            if size != before and before == ONE and size.factor > 1 and REPEAT not in sizes:
                if size.number is None:
                    raise LookupError
                view.repeats, sizes[REPEAT] = size.number, size
                group = (*group, REPEAT)
            elif size != before:
                (axis,) = group
                if axis in view.expanded:
                    raise LookupError
                view.expanded[axis], sizes[axis] = asked, size
            result.append(group)
        return result

    def _regroup(
        self, node: ir.Node, groups: Sequence[Group], sizes: dict[int, Size]
    ) -> list[Group]:
        target, shape = self._target(node)
        pending = [axis for group in groups for axis in group if sizes[axis] != ONE]
        result = []
        for size in shape:
            taken: list[int] = []
            while (found := product(sizes[axis] for axis in taken)) != size:
                # The target size is this axis's size or 1. No target exceeds its source, and a
                # Reshape keeps the element count, so the two sizes are equal.
                if len(taken) == 1 and INFERRED not in target and self._symbols.covers(found, size):
                    sizes[taken[0]] = size
                    break
                taken.append(pending.pop(0))
            result.append(tuple(taken))
        if pending:
            raise LookupError
        return result


def _axes_of(groups: Sequence[Group], rank: int) -> list[int]:
    """Returns the source's axis for each group, or raises ValueError if that is no permutation.

    An empty group gets one of the axes of size 1 that were dropped on the way.
    """
    if len(groups) != rank:
        raise ValueError("it has another rank")
    dropped = [axis for axis in range(rank) if not any(axis in group for group in groups)]
    axes = []
    for place, group in enumerate(groups):
        is_repeated = place == rank - 3 and group[-1:] == (REPEAT,)
        (axis,) = (group[:-1] if is_repeated else group) or [dropped.pop(0)]
        axes.append(axis)
    if REPEAT in axes:
        raise ValueError("it repeats another axis than the heads")
    return axes
