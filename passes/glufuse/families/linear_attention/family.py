"""The family of linear attention."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from glufuse.families.linear_attention import match, plan, reference
from glufuse.families.linear_attention.site import POOL, ROLES
from glufuse.fusion.family import Family
from glufuse.fusion.op_info import OpInfo, StockOp, unbounded_work
from glufuse.fusion.search import Search, one_op_rule
from glufuse.fusion.site import Site
from glufuse.graph.refusals import Refusal
from glufuse.graph.shapes.other_ops import linear_attention
from glufuse.workspace.plan import Bounds, Plan, PlanRequest

_INFO = OpInfo(
    plan.KIND,
    linear_attention,
    other_work=unbounded_work,
    cache_inputs=(ROLES.index("past_state"),),
)


class LinearAttentionFamily(Family):
    kinds = (plan.KIND,)
    ops = dict.fromkeys(POOL.names, _INFO)
    reference = reference.RULES
    stock_ops = dict.fromkeys((match.OP, "LinearAttention"), StockOp(plan.KIND, lambda use: 0))
    dtypes = ("float32", "float16")
    shape_axes: Mapping[str, Sequence[str]] = {plan.KIND: plan.AXES}

    def match(self, search: Search) -> Iterator[Site | Refusal]:
        yield from search.walk({match.OP: one_op_rule(plan.KIND, match.read_recurrence)})

    def plan(self, request: PlanRequest) -> Plan:
        return plan.plan_recurrence(request)

    def bounds(self, request: PlanRequest) -> Bounds:
        return plan.recurrence_bounds(request)
