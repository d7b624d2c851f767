"""The family of the ops that earlier releases wrote. It matches and plans nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from glufuse.errors import GlufuseError
from glufuse.families.legacy import nodes
from glufuse.fusion.family import Family
from glufuse.fusion.search import Search
from glufuse.fusion.site import Site
from glufuse.graph.editing import detach, subgraphs, substitute
from glufuse.graph.refusals import Refusal
from glufuse.graph.shapes.constants import stored_tensor
from glufuse.workspace.plan import Bounds, Plan, PlanRequest


class LegacyFamily(Family):
    kinds = ()
    ops = nodes.op_infos()

    def match(self, search: Search) -> Iterator[Site | Refusal]:
        return iter(())

    def plan(self, request: PlanRequest) -> Plan:
        raise GlufuseError(f"unknown op '{request.kind}'")

    def bounds(self, request: PlanRequest) -> Bounds:
        raise GlufuseError(f"unknown op '{request.kind}'")

    def before_unpacking(self, inlined: Sequence[ir.Node]) -> None:
        """Resolves the If nodes with which the bodies of format version 2 chose their steps."""
        for node in inlined:
            if subgraphs(node):
                _take_branch(node)


def _take_branch(if_node: ir.Node) -> None:
    """Replaces an If that compares two constants with the branch that it takes.

    Each If of an inlined body tests whether one of the fused node's attributes equals a number.
    """
    test = if_node.inputs[0].producer() if if_node.op_type == "If" and if_node.inputs[0] else None
    sides = [stored_tensor(value) for value in test.inputs if value] if test else []
    if test is None or test.op_type != "Equal" or if_node.graph is None or None in sides:
        return
    first, second = (side.numpy() for side in sides if side is not None)
    branch = if_node.attributes["then_branch" if first == second else "else_branch"].as_graph()
    nodes, result = list(branch), branch.outputs.pop()
    branch.remove(nodes)
    if_node.graph.insert_before(if_node, nodes)
    substitute(if_node.outputs[0], result)
    for body in subgraphs(if_node):
        for node in body:
            detach(node)
    if_node.graph.remove(if_node, safe=True)
