"""The convolution family's entry points for the pass."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

import onnx_ir as ir

from glufuse.families.activation import reference as activation_reference
from glufuse.families.convolution import causal, layouts, plan, reference
from glufuse.families.convolution.borders import remove_barriers, shield_borders
from glufuse.families.convolution.casts import Casts
from glufuse.families.convolution.compound_ops import COMPOUND_OPS
from glufuse.families.convolution.in_place import declare_residuals
from glufuse.families.convolution.match import Regions
from glufuse.families.convolution.nodes import OP_INFOS, fused_ranks
from glufuse.families.convolution.reorder import find_reorderings
from glufuse.families.convolution.stock_ops import STOCK_OPS
from glufuse.families.convolution.transposes import Transposes, share_entries
from glufuse.fusion.family import Family
from glufuse.fusion.search import Search, one_op_rule
from glufuse.fusion.site import Site
from glufuse.graph import ops
from glufuse.graph.editing import remove_unused
from glufuse.graph.facts import Facts
from glufuse.graph.no_ops import drop_no_ops
from glufuse.graph.refusals import Refusal
from glufuse.workspace.plan import Bounds, Plan, PlanRequest


class ConvolutionFamily(Family):
    kinds = (plan.KIND,)
    ops = OP_INFOS
    reference = activation_reference.RULES | reference.RULES
    stock_ops = STOCK_OPS
    compound_ops = COMPOUND_OPS
    dtypes = ("float32",)
    plan_flags = ("winograd",)
    shape_axes: Mapping[str, Sequence[str]] = {plan.KIND: plan.AXES}

    def match(self, search: Search) -> Iterator[Site | Refusal]:
        regions = Regions(search)
        search.claimed |= regions.claimed
        yield from regions.sites
        yield from regions.refusals
        yield from search.walk({causal.OP: one_op_rule(plan.KIND, causal.read_causal)})

    def plan(self, request: PlanRequest) -> Plan:
        return plan.plan_convolution(request)

    def bounds(self, request: PlanRequest) -> Bounds:
        return plan.convolution_bounds(request)

    def after_round(self, facts: Facts) -> None:
        results = (node.outputs[0] for node in facts.nodes if node.outputs)
        has_float16 = ops.FLOAT16 in map(facts.dtype, results)
        for rank in fused_ranks(facts.model):
            if has_float16:
                Casts(facts.renewed(), rank, set(facts.nodes)).run()
            Transposes(facts.renewed(), layouts.to_first(rank)).run()
        share_entries(facts.renewed())

    def match_leftovers(self, facts: Facts, original: Collection[ir.Node]) -> Iterator[Site]:
        return find_reorderings(facts.renewed(), original)

    def after_pass(self, facts: Facts, original: Collection[ir.Node]) -> None:
        facts = facts.renewed()
        declare_residuals(facts, original)
        shield_borders(facts, original)

    def after_restore(self, facts: Facts) -> None:
        """Removes the barriers, and cancels the Transposes so that channels come first again."""
        model = facts.model
        moves = remove_barriers(model)
        moves += [node for node in model.graph.all_nodes() if node.op_type == "Transpose"]
        for axes in map(layouts.to_last, layouts.RANKS):
            if any(layouts.is_transpose(node, axes) for node in moves):
                Transposes(facts.renewed(), axes).run()
        # A removed node that produced a graph output has become an Identity.
        copies = [node for node in moves if node.graph and node.op_type == "Identity"]
        sources = [value.producer() for node in copies for value in node.inputs if value]
        drop_no_ops(facts.renewed(), copies, renamable=filter(None, sources))
        remove_unused(model, [node.outputs[0] for node in copies])
