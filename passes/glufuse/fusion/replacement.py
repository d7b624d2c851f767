"""A site with its plan and its packed weights, ready to be checked and put into the graph."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.fusion.options import Options
from glufuse.fusion.site import NodeSpec, Pool, Site
from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.facts import Facts
from glufuse.weights.store import Store
from glufuse.workspace.plan import Plan

_Stated = int | float | str | tuple[int, ...] | ir.TensorProtocol


@dataclass(frozen=True)
class Replacement:
    site: Site
    spec: NodeSpec
    plan: Plan
    op: str  # if the spec has a pool, this is its first name until `OpNames` has chosen one
    output_type: ir.DataType
    target: str
    is_widened: bool  # the site is 16-bit, and its node takes and gives float32
    opset: int

    @classmethod
    def of(cls, facts: Facts, site: Site, options: Options, store: Store) -> Replacement:
        plan = site.plan(facts, options)
        spec = site.spec(store)
        is_widened = site.needs_float32(facts)
        op = spec.op.names[0] if isinstance(spec.op, Pool) else spec.op
        output_type = facts.dtype(site.output) or site.dtype
        if is_widened and site.output not in site.unwidened:
            output_type = ops.FLOAT32
        target = options.target.name
        return cls(site, spec, plan, op, output_type, target, is_widened, facts.opsets[""])

    @functools.cached_property
    def attributes(self) -> Mapping[str, _Stated]:
        stated: dict[str, _Stated] = {}
        for name, value in self.spec.attributes.items():
            stated[name] = ir.tensor(value) if isinstance(value, np.ndarray) else value
        plan = self.plan
        stated |= {"T": int(self.output_type), "target": self.target, "tile": plan.tile}
        stated |= {"workspace_bytes": plan.workspace_bytes, "workspace_min": plan.workspace_min}
        if plan.workspace_max is not None:
            stated["workspace_max"] = plan.workspace_max
        return {**stated, **plan.attributes}

    def make_nodes(
        self, operands: Sequence[ir.Value], weights: Mapping[str, ir.Value]
    ) -> list[ir.Node]:
        """Returns new nodes that compute the site from `operands`. The last gives its outputs."""
        op = Body(self.opset)
        by_role = {**self.site.connect(op, operands), **weights}
        inputs, count = [by_role[role] for role in self.spec.roles], len(self.site.outputs)
        fused = ir.node(self.op, inputs, self.attributes, domain=ops.DOMAIN, num_outputs=count)
        if axes := self.site.output_axes:
            return [*op.nodes, fused, ir.node("Transpose", fused.outputs, {"perm": axes})]
        return [*op.nodes, fused]

    def function(self, model: ir.Model) -> ir.Function:
        """Returns the op's fallback function.

        It is built anew, unless the op has a fixed name and the model already has its function.
        """
        existing = model.functions.get((ops.DOMAIN, self.op, ""))
        if existing is not None and not isinstance(self.spec.op, Pool):
            return existing
        op, inputs = Body(self.opset), {role: ir.Value(name=role) for role in self.spec.roles}
        for role, tensor in self.spec.weights.items():
            inputs[role].dtype = tensor.dtype
        outputs = self.site.body(op, inputs)
        for value in inputs.values():
            value.type = None  # other nodes may call the function with other types
        domains = sorted({node.domain for node in op.nodes})
        imports = {domain: model.opset_imports[domain] for domain in domains}
        graph = ir.Graph(list(inputs.values()), outputs, nodes=op.nodes, opset_imports=imports)
        # ONNX Runtime 1.20 needs the nodes named.
        for index, node in enumerate(graph):
            node.name = f"n{index}"
            for place, output in enumerate(node.outputs):
                output.name = f"t{index}_{place}" if place else f"t{index}"
        # onnx's reference evaluator wants every declared attribute on every node.
        names = sorted(self.attributes.keys() - {"workspace_max"})
        declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in names]
        return ir.Function(ops.DOMAIN, self.op, graph=graph, attributes=declared)


def fused_among(nodes: Sequence[ir.Node]) -> ir.Node:
    return next(node for node in nodes if node.domain == ops.DOMAIN)
