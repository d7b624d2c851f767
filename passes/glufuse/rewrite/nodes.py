"""A site, planned and packed: all that its node needs, still apart from the graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from glufuse import ops, tiling
from glufuse.body import Body
from glufuse.facts import Facts
from glufuse.families.site import Attribute, Form, Site
from glufuse.formats.store import Store
from glufuse.options import Options

_Stated = int | float | str | tuple[int, ...] | ir.TensorProtocol


@dataclass(frozen=True)
class Replacement:
    site: Site
    form: Form
    plan: tiling.Plan
    attributes: Mapping[str, _Stated]
    is_widened: bool  # the site is 16-bit, and its node takes and gives float32
    opset: int

    def make_nodes(
        self, operands: Sequence[ir.Value], weights: Mapping[str, ir.Value]
    ) -> list[ir.Node]:
        """New nodes that read these values as the site's operands. The last gives its outputs."""
        op = Body(self.opset)
        by_role = {**self.site.connect(op, operands), **weights}
        inputs, count = [by_role[role] for role in self.form.roles], len(self.site.outputs)
        fused = ir.node(self.form.op, inputs, self.attributes, domain=ops.DOMAIN, num_outputs=count)
        if axes := self.site.OUTPUT_AXES:
            return [*op.nodes, fused, ir.node("Transpose", fused.outputs, {"perm": axes})]
        return [*op.nodes, fused]

    def function(self, model: ir.Model) -> ir.Function:
        """The one that the model has for this op, or else a new one."""
        if (existing := model.functions.get((ops.DOMAIN, self.form.op, ""))) is not None:
            return existing
        op, inputs = Body(self.opset), {role: ir.Value(name=role) for role in self.form.roles}
        outputs = self.site.body(op, inputs)
        activations = [inputs[role] for role in self.form.roles if role not in self.form.weights]
        nodes = [*_copies_for_branches(activations, op.nodes), *op.nodes]
        domains = sorted({node.domain for node in op.nodes})
        imports = {domain: model.opset_imports[domain] for domain in domains}
        graph = ir.Graph(list(inputs.values()), outputs, nodes=nodes, opset_imports=imports)
        # Each branch has numbered its own from zero. ONNX Runtime 1.20 needs the nodes named, too.
        for index, node in enumerate(graph.all_nodes()):
            node.name = f"n{index}"
            for place, output in enumerate(node.outputs):
                output.name = f"t{index}_{place}" if place else f"t{index}"
        # onnx's reference evaluator wants every declared attribute on every node.
        names = sorted(self.attributes.keys() - {"workspace_max"})
        declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in names]
        return ir.Function(ops.DOMAIN, self.form.op, graph=graph, attributes=declared)


def _copies_for_branches(inputs: Sequence[ir.Value], body: Collection[ir.Node]) -> list[ir.Node]:
    """ONNX Runtime drops two Casts that cancel without telling a subgraph that reads their result.

    So the branches of a body's Ifs read copies of the function's inputs.
    """
    copies = []
    for value in inputs:
        if uses := [use for use in value.uses() if use.node not in body]:
            copies.append(ir.node("Identity", [value]))
            for node, index in uses:
                node.replace_input_with(index, copies[-1].outputs[0])
    return copies


def fused_among(nodes: Sequence[ir.Node]) -> ir.Node:
    return next(node for node in nodes if node.domain == ops.DOMAIN)


def as_stated(attributes: Mapping[str, Attribute]) -> dict[str, _Stated]:
    return {
        name: value if isinstance(value, int | float | tuple) else ir.tensor(value)
        for name, value in attributes.items()
    }


def prepare(facts: Facts, site: Site, options: Options, store: Store) -> Replacement:
    plan, form, is_widened = site.plan(facts, options), site.form(store), site.needs_float32(facts)
    attributes = as_stated(form.attributes)
    gives_float32 = is_widened and site.output not in site.unwidened
    attributes |= {
        "T": int(ops.FLOAT32 if gives_float32 else facts.dtype(site.output) or site.dtype),
        "target": options.target.name,
        "tile": plan.tile,
        "workspace_bytes": plan.workspace_bytes,
        "workspace_min": plan.workspace_min,
        **({} if plan.workspace_max is None else {"workspace_max": plan.workspace_max}),
        **plan.attributes,
    }
    return Replacement(site, form, plan, attributes, is_widened, facts.opsets[""])
