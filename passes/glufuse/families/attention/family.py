"""The attention family's entry points for the pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from glufuse.families.attention import (
    match_group_query,
    match_ops,
    match_softmax,
    nodes,
    plan,
    reference,
)
from glufuse.families.attention.compound_ops import COMPOUND_OPS
from glufuse.families.attention.stock_ops import STOCK_OPS
from glufuse.fusion.family import Family
from glufuse.fusion.search import RootRule, Search, one_op_rule
from glufuse.fusion.site import Site
from glufuse.graph.refusals import Refusal
from glufuse.session_options import Effect
from glufuse.workspace.plan import Bounds, Plan, PlanRequest

_RULES: dict[str, RootRule] = {
    **dict.fromkeys(match_softmax.ROOTS, match_softmax.match),
    **{name: one_op_rule(plan.KIND, read) for name, read in match_ops.READERS.items()},
    match_group_query.OP: one_op_rule(plan.KIND, match_group_query.read_group_query),
}


class AttentionFamily(Family):
    kinds = (plan.KIND,)
    ops = nodes.op_infos()
    reference = reference.RULES
    stock_ops = STOCK_OPS
    compound_ops = COMPOUND_OPS
    skipped_for: Mapping[Effect, str] = {Effect.TRANSPOSED_VALUES: plan.KIND}
    shape_axes: Mapping[str, Sequence[str]] = {plan.KIND: plan.AXES}

    def match(self, search: Search) -> Iterator[Site | Refusal]:
        yield from search.walk(_RULES)

    def plan(self, request: PlanRequest) -> Plan:
        return plan.plan_attention(request)

    def bounds(self, request: PlanRequest) -> Bounds:
        return plan.attention_bounds(request)
