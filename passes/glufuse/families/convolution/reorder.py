"""The site for a Transpose at a region's border, and the rule for which of them it replaces.

ONNX Runtime's Transpose is slow on few channels, and divides even a tiny image among its threads.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.families.convolution import layouts
from glufuse.families.convolution.borders import PUSHED_THROUGH
from glufuse.families.convolution.nodes import is_in_region
from glufuse.families.convolution.plan import KIND
from glufuse.families.convolution.site import NO_SCRATCH, references
from glufuse.fusion.options import Options
from glufuse.fusion.site import Inputs, NodeSpec, Shape, Site
from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.editing import op_name, subgraphs
from glufuse.graph.facts import Facts
from glufuse.graph.shapes.known import Array
from glufuse.weights.store import Store
from glufuse.workspace.plan import Plan


@dataclass(frozen=True, eq=False)
class Reordering(Site):
    IS_EXACT = True

    x: ir.Value
    result: ir.Value
    perm: layouts.Axes
    dtype: ir.DataType = ops.FLOAT32

    @property
    def kind(self) -> str:
        return KIND

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return (self.x,)

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return (self.result,)

    def spec(self, store: Store) -> NodeSpec:
        return NodeSpec(layouts.REORDER_OP, {"perm": self.perm}, ["x"])

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        return {"x": operands[0]}

    def plan(self, facts: Facts, options: Options) -> Plan:
        return NO_SCRATCH

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        return [op.Transpose(inputs["x"], **references("perm"))]

    def sample_shape(self, facts: Facts) -> Shape:
        # Each side fills the widest vector and leaves a tail.
        return (2, 19, 21, 17)[: len(self.perm)]

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        yield {self.x: random.standard_normal(shape)}


def find_reorderings(facts: Facts, original: Collection[ir.Node]) -> Iterator[Reordering]:
    """Yields a site for each new Transpose at a border, unless ONNX Runtime could get rid of it."""
    borders = _linked_to(facts, is_in_region)
    mergeable = _linked_to(facts, lambda node: op_name(node) == "Transpose")
    foldable = _foldable(facts)
    for node in facts.nodes:
        if node in original or op_name(node) != "Transpose" or node not in borders:
            continue
        x, result, perm = node.inputs[0], node.outputs[0], layouts.moved_channels(node)
        if x is None or perm is None or facts.dtype(result) != ops.FLOAT32:
            continue
        if node not in mergeable and x not in foldable and not layouts.keeps_order(facts, x, perm):
            yield Reordering(x, result, perm)


def _linked_to(facts: Facts, is_target: Callable[[ir.Node], bool]) -> set[ir.Node]:
    """Returns the nodes from which a Transpose could be pushed up or down to a target."""

    def leads_there(node: ir.Node, found: set[ir.Node]) -> bool:
        return is_target(node) or (node in found and op_name(node) in PUSHED_THROUGH)

    below: set[ir.Node] = set()
    for node in facts.nodes:
        producers = [value.producer() for value in node.inputs if value]
        if any(leads_there(producer, below) for producer in producers if producer):
            below.add(node)
    above: set[ir.Node] = set()
    for node in reversed(facts.nodes):
        readers = [reader for value in node.outputs for reader in value.consumers()]
        if any(leads_there(reader, above) for reader in readers):
            above.add(node)
    return below | above


def _foldable(facts: Facts) -> set[ir.Value]:
    """Returns the values that depend on weights and shapes alone, so may be computed at loading."""
    values: set[ir.Value] = set()
    for node in facts.nodes:
        inputs = list(filter(None, node.inputs))
        values.update(value for value in inputs if value.is_initializer())
        if op_name(node) == "Shape" or (values.issuperset(inputs) and not subgraphs(node)):
            values.update(node.outputs)
    return values
