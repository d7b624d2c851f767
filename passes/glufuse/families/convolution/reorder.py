"""The site for a Transpose at a region's border, and the rule for which of them it replaces.

ONNX Runtime's Transpose is slow on few channels, and divides even a tiny image among its threads.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.families.convolution import layouts
from glufuse.families.convolution.borders import PUSHED_THROUGH, above, below, leads_to
from glufuse.families.convolution.nodes import is_in_region
from glufuse.families.convolution.plan import KIND
from glufuse.families.convolution.site import NO_SCRATCH, references
from glufuse.fusion.options import Options
from glufuse.fusion.site import Inputs, NodeSpec, Shape, Site
from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.editing import op_name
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
    is_entry: bool  # whether it leads into a region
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
        return NodeSpec(layouts.REORDER_OP, {"perm": self.perm, "entry": int(self.is_entry)}, ["x"])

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
    """Yields a site for each new Transpose at a border, unless ONNX Runtime may do better."""
    entries = above(facts, is_in_region)
    borders = below(facts, is_in_region) | entries
    mergeable = _mergeable(facts)
    for node in facts.nodes:
        if node in original or not _is_transpose(node) or node not in borders or node in mergeable:
            continue
        result, perm = node.outputs[0], layouts.moved_channels(node)
        if perm is None or facts.dtype(result) != ops.FLOAT32:
            continue
        (x,) = facts.data_inputs(node)
        # A Reorder that moves nothing still wakes the threads for the layers after it.
        feeds_region = any(is_in_region(reader) for reader in result.consumers())
        if x not in facts.foldable and (feeds_region or not layouts.keeps_order(facts, x, perm)):
            yield Reordering(x, result, perm, node in entries)


def _is_transpose(node: ir.Node) -> bool:
    return op_name(node) == "Transpose"


def _mergeable(facts: Facts) -> set[ir.Node]:
    """Returns the nodes from which a Transpose could be pushed until it meets another one.

    The two may follow each other, or lead to two inputs of one node.
    """
    followers = below(facts, _is_transpose)

    @functools.cache
    def is_meeting(node: ir.Node) -> bool:
        producers = {value.producer() for value in node.inputs if value}
        moved = [each for each in producers if each and leads_to(each, _is_transpose, followers)]
        return _is_transpose(node) or (op_name(node) in PUSHED_THROUGH and len(moved) > 1)

    return followers | above(facts, is_meeting)
