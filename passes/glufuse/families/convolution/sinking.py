"""Cancels a conversion of images against its inverse further down.

Each fused node has its own Transposes before and after it, and in a float16 model its own Casts. A
conversion out of a region's form is moved down through the nodes that work in either form, if there
is a conversion back below. The two then cancel, and only a region's borders keep one.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import onnx_ir as ir

from glufuse.families.convolution import layouts
from glufuse.families.convolution.layouts import Axes
from glufuse.graph.body import Body
from glufuse.graph.editing import Names, bypass, op_name, remove_unused, substitute
from glufuse.graph.facts import Facts


class Sinker(ABC):
    def __init__(self, facts: Facts, entering: Axes) -> None:
        """`entering` is the `perm` that takes an image into the region's layout."""
        self.facts, self.entering, self.rank = facts, entering, len(entering)
        self._names = Names(facts.model)

    @abstractmethod
    def enters(self, node: ir.Node) -> bool:
        """Whether a node converts into the region's form."""

    @abstractmethod
    def before_leaving(self, value: ir.Value) -> ir.Value | None:
        """Returns the value in the region's form, if it has just been converted out of it."""

    @abstractmethod
    def enter(self, op: Body, value: ir.Value, rank: int) -> ir.Value:
        """Records the conversion of a small operand from outside the region."""

    @abstractmethod
    def leave(self, op: Body, value: ir.Value) -> ir.Value:
        """Records the conversion of a node's result, which is now in the region's form."""

    @abstractmethod
    def adapt(self, op: Body, node: ir.Node) -> None:
        """Changes whatever else a node needs to work in the region's form."""

    @abstractmethod
    def redirect_shape(self, op: Body, shape: ir.Node, source: ir.Value) -> None:
        """Makes a Shape read `source`, so that it does not keep a conversion alive."""

    def is_transparent(self, node: ir.Node) -> bool:
        """Whether a node is only a part of a conversion, which `before_leaving` looks through."""
        return False

    def run(self) -> None:
        sinking, maybe_unused = self._on_the_way_back(), list[ir.Value]()
        for node in self.facts.nodes:
            inputs, op = list(filter(None, node.inputs)), Body(self.facts.opsets[""])
            if self.enters(node) and (source := self._source(node, 0)):
                bypass(node, source)
                maybe_unused += [*inputs, *node.outputs]
            elif op_name(node) == "Shape" and inputs and (source := self._source(node, 0)):
                self.redirect_shape(op, node, source)
                self._insert_before(node, op)
                maybe_unused += inputs
            elif node in sinking and self._sink(op, node, sinking[node]):
                self._insert_before(node, op)
                maybe_unused += [*inputs, *(self._leave_after(node, v) for v in node.outputs)]
        remove_unused(self.facts.model, maybe_unused)

    def _on_the_way_back(self) -> dict[ir.Node, dict[int, int | None]]:
        """Returns the nodes that lead to a conversion back, with the indices of their images.

        Each index comes with the operand's rank if it is free to convert, and otherwise with None.
        The values themselves are replaced along the way.
        """
        wanted: set[ir.Value | None] = set()
        found = {}
        for node in reversed(self.facts.nodes):
            is_wanted = not wanted.isdisjoint(node.outputs)
            if self.enters(node) or (is_wanted and self.is_transparent(node)):
                wanted.add(node.inputs[0])
            elif is_wanted:
                images = layouts.images_of(self.facts, node, self.rank)
                wanted.update(images)
                found[node] = {
                    index: self._free_rank(node, value)
                    for index, value in enumerate(node.inputs)
                    if value and value in images
                }
        return found

    def _free_rank(self, node: ir.Node, value: ir.Value) -> int | None:
        is_free = layouts.is_free_to_move(self.facts, node, value, self.entering)
        return len(self.facts.shape(value) or ()) if is_free else None

    def _source(self, node: ir.Node, index: int) -> ir.Value | None:
        value = node.inputs[index]
        return self.before_leaving(value) if value and value.graph is node.graph else None

    def _sink(self, op: Body, node: ir.Node, images: dict[int, int | None]) -> bool:
        sources = {index: self._source(node, index) for index in images}
        others = [images[index] for index, source in sources.items() if source is None]
        if len(others) == len(images) or None in others:
            return False
        self.adapt(op, node)
        for index, source in sources.items():
            value = node.inputs[index]
            assert value is not None
            node.replace_input_with(index, source or self.enter(op, value, images[index] or 0))
        return True

    def _insert_before(self, node: ir.Node, op: Body) -> None:
        assert node.graph is not None
        self._names.assign(op.nodes, f"{node.outputs[0].name}.operand")
        node.graph.insert_before(node, op.nodes)

    def _leave_after(self, node: ir.Node, output: ir.Value) -> ir.Value:
        """Inserts a conversion after an output. It takes over that output's readers and name."""
        assert node.graph is not None
        op, stand_in = Body(self.facts.opsets[""]), ir.Value(type=output.type, shape=output.shape)
        result = self.leave(op, stand_in)
        self._names.assign(op.nodes, f"{output.name}.border")
        substitute(output, result)
        stand_in.replace_all_uses_with(output)
        output.name = self._names.fresh(f"{output.name}.moved")
        output.type, output.shape = stand_in.type, stand_in.shape
        node.graph.insert_after(node, op.nodes)
        return result
