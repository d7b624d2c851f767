"""Moves each selection of rows up through the nodes that treat rows alone.

Those nodes then compute only the rows that are read, such as a classifier's first token.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from glufuse.fusion import coverage
from glufuse.fusion.family import Families
from glufuse.fusion.op_info import NODE_COST
from glufuse.fusion.row_regions import RowRegion, region_above
from glufuse.fusion.stale import forget_stale_sizes
from glufuse.graph.body import Body
from glufuse.graph.editing import Names, detach, op_name, substitute
from glufuse.graph.facts import Facts, optional
from glufuse.graph.selections import SELECTING_OPS, Selection, read_selection

# A selection that keeps more than this share may cost more in copies than it saves.
_MAX_KEPT_SHARE = 0.5
# One that keeps several rows may keep them all, and copies them for nothing. Copying a value takes
# as long as about ten multiply-adds, so with this many for each value that loses 2% at most.
_MIN_WORK_FOR_A_COPY = 500
# One selection can clear the way for the next. The limit keeps the time linear.
_MAX_ROUNDS = 4


def move_selections(model: ir.Model, families: Families, *, everywhere: bool) -> list[str]:
    """Moves the selections for which that pays, and returns the names of their results."""
    moved: list[str] = []
    for _ in range(_MAX_ROUNDS):
        candidates = list(filter(_may_select, model.graph.all_nodes()))
        names = _Mover(model, families, everywhere).move_all(candidates) if candidates else []
        if not names:
            break
        moved += names
    return moved


def _may_select(node: ir.Node) -> bool:
    """A quick test that spares most models another shape inference."""
    source = optional(node, 0) if op_name(node) in SELECTING_OPS else None
    if source is None or len(source.uses()) > 1 or source.graph is not node.graph:
        return False
    return op_name(source.producer()) not in ("", "Constant", "Expand", "Shape", "Transpose")


class _Mover:
    def __init__(self, model: ir.Model, families: Families, everywhere: bool) -> None:
        self._model, self._families, self._everywhere = model, families, everywhere
        self._facts = families.facts(model)
        self._multiply_adds = coverage.measure(self._facts, families).for_one_row
        self._changed: set[ir.Node] = set()  # the facts about these nodes are out of date
        self._names = Names(model)

    def move_all(self, candidates: Sequence[ir.Node]) -> list[str]:
        moved = []
        for node in candidates:
            selection = read_selection(self._facts, node)
            if selection is None or selection.kept > _MAX_KEPT_SHARE * selection.rows:
                continue
            region = region_above(self._facts, self._families, selection.source, node)
            region = region.from_its_products(self._multiply_adds)
            touched = {*region.nodes, *(value.producer() for value in region.inputs)}
            if region.nodes and touched.isdisjoint(self._changed) and self._move(selection, region):
                moved.append(node.outputs[0].name or "")
        return moved

    def _move(self, selection: Selection, region: RowRegion) -> bool:
        facts, node, op = self._facts, selection.node, Body(self._facts.opsets[""])
        # The region's nodes name axes by number, so axes that the selection drops are put back.
        dropped = selection.dropped_axes
        if (whole := self._broadcast(op, selection, region.inputs)) is None:
            return False
        selected = {}
        for value, expanded in whole.items():
            rows = op.op(node.op_type, [expanded, *node.inputs[1:]], dict(node.attributes))
            selected[value] = op.along("Unsqueeze", rows, dropped) if dropped else rows
        before, result = list(op.nodes), selection.source
        if dropped:
            result = op.along("Squeeze", result, dropped)
        if not self._everywhere and not self._pays(selection, region, op):
            for unused in op.nodes:
                detach(unused)
            return False

        if not self._changed:
            forget_stale_sizes(self._model, facts)
        self._names.assign(op.nodes, f"{node.outputs[0].name}.rows")
        for member, indices in region.nodes.items():
            for index in indices:
                if (source := member.inputs[index]) in selected:
                    member.replace_input_with(index, selected[source])
            for output in member.outputs:
                sizes = facts.shape(output) if output.type else None
                output.shape = ir.Shape([*[None] * (len(sizes) - 1), sizes[-1]]) if sizes else None
        assert node.graph is not None
        # The region moves down, since the selection's indices may be computed after its nodes.
        node.graph.insert_before(node, [*before, *region.nodes, *op.nodes[len(before) :]])
        old = node.outputs[0]
        substitute(old, result)
        # Other tools cannot infer past a fused node.
        if dtype := facts.dtype(old):
            result.dtype = dtype
        if result.type and result.shape is None and not result.is_graph_output():
            result.shape = ir.Shape(facts.shape(old) or ())
        node.graph.remove(node, safe=True)
        self._changed.update([*region.nodes, *op.nodes])
        return True

    def _broadcast(
        self, op: Body, selection: Selection, inputs: Sequence[ir.Value]
    ) -> dict[ir.Value, ir.Value] | None:
        """Returns each input with all the rows of the region's result, so that it can be cut alike.

        Returns None if no input has the result's rank.
        """
        facts, rank = self._facts, _rank(self._facts, selection.source)
        first, *others = sorted(inputs, key=lambda value: -_rank(facts, value))
        if _rank(facts, first) != rank:
            return None
        if all(_rank(facts, value) == rank for value in others):
            shapes = {tuple((facts.symbols.shape(value) or ())[:-1]) for value in inputs}
            if selection.keeps_an_end or len(shapes) == 1:
                return {value: value for value in inputs}

        def rows_of(value: ir.Value) -> ir.Value:
            sizes = op.Slice(op.Shape(value), op.integers([0]), op.integers([-1]))
            return op.Concat(sizes, op.integers([1]), axis=0)

        whole = first
        for value in others:
            whole = op.Expand(whole, rows_of(value))
        shape = rows_of(whole)
        return {first: whole} | {value: op.Expand(value, shape) for value in others}

    def _pays(self, selection: Selection, region: RowRegion, op: Body) -> bool:
        work = sum(self._multiply_adds.get(node, 0) for node in region.nodes)
        widths = ((self._facts.shape(value) or [None])[-1] or 1 for value in region.inputs)
        if selection.kept > 1 and work < _MIN_WORK_FOR_A_COPY * sum(widths):
            return False
        added = sum(node.op_type != "Constant" for node in op.nodes) - 1
        return (selection.rows - selection.kept) * work >= NODE_COST * max(added, 1)


def _rank(facts: Facts, value: ir.Value) -> int:
    return len(facts.shape(value) or ())
