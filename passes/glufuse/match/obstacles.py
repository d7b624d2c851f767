"""What keeps a matched site from being fused."""

from __future__ import annotations

import onnx_ir as ir

from glufuse import ops
from glufuse.graphs import op_name, subgraphs
from glufuse.match import profit
from glufuse.match.facts import Facts
from glufuse.match.sites import Site
from glufuse.options import Options
from glufuse.shapes.standard_ops import find_schema

_HAVE_FLOAT32_KERNELS = {"Clip", "Gelu", "LayerNormalization", "QuickGelu", "Relu", "Softmax"}


class Obstacles:
    def __init__(self, facts: Facts, options: Options, respect_layout: bool) -> None:
        self._facts, self._options = facts, options
        self._blocked = profit.blocked_values(facts) if respect_layout else set()
        self._quantized = profit.quantized_values(facts)
        self._mapped: set[ir.Graph] = set()
        self._needs_ranks = self._refuses_functions = False
        for node in facts.nodes:
            if op_name(node) == "SequenceMap" or node.graph in self._mapped:
                self._mapped.update(subgraphs(node))
            self._refuses_functions |= node.graph in self._mapped and _may_expand(facts, node)
            for body in subgraphs(node) if op_name(node) == "Scan" else ():
                self._needs_ranks |= any(output.shape is None for output in body.outputs)

    def why_left_alone(self, site: Site) -> str | None:
        target = self._options.target
        if 0 in (self._facts.shape(site.inputs[0]) or ()):
            return "it is statically empty"
        if site.dtype == ops.BFLOAT16 and not target.has_bfloat16:
            return f"{target.name} has no bfloat16"
        if site.output.graph in self._mapped:
            return "ONNX Runtime cannot call its fallback function from inside a SequenceMap"
        if self._refuses_functions:
            return "with any function in it, ONNX Runtime may fail to load this model's SequenceMap"
        if self._needs_ranks and self._facts.shape(site.output) is None:
            return "its rank is not proved, and ONNX Runtime may have to infer a Scan's from it"
        if not self._options.everywhere and (
            reason := profit.why_unprofitable(self._facts, site, self._quantized)
        ):
            return reason
        return profit.BLOCKED_LAYOUT_REASON if profit.is_blocked(site, self._blocked) else None


def _may_expand(facts: Facts, node: ir.Node) -> bool:
    """Whether ONNX Runtime may run a node through a function, for want of a kernel."""
    if node.op_type in _HAVE_FLOAT32_KERNELS and facts.dtype(node.outputs[0]) == ops.FLOAT32:
        return False
    schema = find_schema(node.op_type, node.domain, facts.opsets.get(node.domain, 0))
    flags = ("has_function", "has_context_dependent_function")  # which onnx's type stubs lack
    return schema is None or any(getattr(schema, flag) for flag in flags)
