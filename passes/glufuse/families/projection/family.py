"""The family of projections."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from glufuse.families.activation import reference as activation_reference
from glufuse.families.projection import embedding, linear, mlp, nodes, plan, precision, reference
from glufuse.families.projection.compound_ops import COMPOUND_OPS
from glufuse.families.projection.match import match_projections
from glufuse.families.projection.stock_ops import STOCK_OPS
from glufuse.fusion.family import Family
from glufuse.fusion.search import Search
from glufuse.fusion.site import Site
from glufuse.graph.refusals import Refusal
from glufuse.workspace.plan import Bounds, Plan, PlanRequest


class ProjectionFamily(Family):
    kinds = (mlp.KIND, linear.KIND)
    ops = nodes.op_infos()
    reference = activation_reference.RULES | reference.RULES
    stock_ops = STOCK_OPS
    compound_ops = COMPOUND_OPS
    plan_flags = ("integer",)
    shape_axes = plan.AXES

    def match(self, search: Search) -> Iterator[Site | Refusal]:
        return match_projections(search)

    def plan(self, request: PlanRequest) -> Plan:
        return plan.plan_product(request)

    def bounds(self, request: PlanRequest) -> Bounds:
        return plan.product_bounds(request)

    def round_activations(self, model: ir.Model) -> bool:
        return precision.round_stock_nodes(model)

    def before_unpacking(self, inlined: Sequence[ir.Node]) -> None:
        embedding.widen_tables(inlined)
