"""The family of mixtures of experts."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from glufuse.families.experts import match, plan, reference
from glufuse.families.experts.site import POOL
from glufuse.families.experts.stock_ops import STOCK_OPS
from glufuse.families.projection import nodes
from glufuse.fusion.family import Family
from glufuse.fusion.op_info import INT8_TOLERANCE, OpInfo, Use
from glufuse.fusion.search import Search, one_op_rule
from glufuse.fusion.site import Site
from glufuse.graph.refusals import Refusal
from glufuse.graph.shapes.other_ops import like_input
from glufuse.workspace.plan import Bounds, Plan, PlanRequest


def _multiply_adds(use: Use) -> float:
    matrices = 2 + use.attribute("gated")
    return use.attribute("k") * matrices * use.attribute("K_0") * use.attribute("N_0")


def _tolerance(node: ir.Node) -> float:
    """A QMoE with 8-bit weights rounds its rows without saying so."""
    return INT8_TOLERANCE if nodes.rounds_rows(node) else 0


_INFO = OpInfo(
    plan.KIND,
    like_input,
    _multiply_adds,
    tolerance=_tolerance,
    ignores=functools.partial(nodes.format_ignores, format_name=None),
    could_round=functools.partial(nodes.format_could_round, format_name=None),
)


class ExpertsFamily(Family):
    kinds = (plan.KIND,)
    ops = dict.fromkeys(POOL.names, _INFO)
    reference = reference.RULES
    stock_ops = STOCK_OPS
    dtypes = ("float32", "float16")
    shape_axes: Mapping[str, Sequence[str]] = {plan.KIND: plan.AXES}

    def match(self, search: Search) -> Iterator[Site | Refusal]:
        rule = one_op_rule(plan.KIND, functools.partial(match.read_experts, search.options))
        yield from search.walk(dict.fromkeys(match.ROOTS, rule))

    def plan(self, request: PlanRequest) -> Plan:
        return plan.plan_experts(request)

    def bounds(self, request: PlanRequest) -> Bounds:
        return plan.expert_bounds(request)
