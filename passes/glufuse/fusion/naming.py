"""Giving each distinct fallback body in a model a name of its own, from its op's pool."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from glufuse.fusion.replacement import Replacement
from glufuse.fusion.site import Pool
from glufuse.graph import ops
from glufuse.graph.editing import op_name, subgraphs
from glufuse.graph.refusals import Code, Refused


class OpNames:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._bodies: dict[str, bytes | None] = {}  # the body of each op name that is taken
        self._graph_depths: dict[ir.Graph | None, int] = {model.graph: 0}
        self._depths: dict[str, int] = {}  # how deep in subgraphs each op name is used
        for node in model.graph.all_nodes():
            depth = self._graph_depths[node.graph]
            self._graph_depths.update(dict.fromkeys(subgraphs(node), depth + 1))
            if node.domain == ops.DOMAIN:
                self._bodies[node.op_type], self._depths[node.op_type] = None, depth
        for (domain, name, _), function in model.functions.items():
            if domain == ops.DOMAIN:
                self._bodies[name] = body_of(function)

    def assign(self, replacement: Replacement) -> Replacement:
        """Returns the replacement with an op name from its pool, if it has a pool.

        Equal bodies share a name if they are nested equally deep. ONNX Runtime names the values of
        a call after its function, and a subgraph's could otherwise hide those that it reads from
        outside. Raises Refused if the pool has no name left.
        """
        pool = replacement.spec.op
        if not isinstance(pool, Pool):
            if len(self._graph_depths) > 1 and self._subgraph_reads_a_twin(replacement):
                reason = "a subgraph reads a value that its fallback may compute too"
                raise Refused(Code.RUNTIME, reason)
            return replacement
        body = body_of(replacement.function(self._model))
        depth = self._graph_depths[replacement.site.output.graph]
        beside = [name for name in pool.names if self._depths.get(name, depth) == depth]
        equal = [name for name in beside if self._bodies.get(name) == body]
        free = [name for name in pool.names if name not in self._bodies]
        if not equal and not free:
            reason = f"the model already has {pool.size} other forms of {pool.base}, the maximum"
            raise Refused(Code.VARIANT, reason)
        name = (equal or free)[0]
        self._bodies[name], self._depths[name] = body, depth
        return dataclasses.replace(replacement, op=name)

    def _subgraph_reads_a_twin(self, replacement: Replacement) -> bool:
        """Whether a subgraph reads a value that may equal one within the site's fallback.

        ONNX Runtime would merge the two under the fallback's name. An op without a pool has that
        name at every depth, so a call in the subgraph would hide the value.
        """
        site = replacement.site
        body_ops = {op_name(node) for node in replacement.function(self._model)}
        twins, pending = set(site.operands), list(site.operands)
        while pending:
            value = pending.pop()
            for node in value.consumers():
                if node.graph is not site.output.graph:
                    if value not in site.operands and value.graph is site.output.graph:
                        return True
                elif op_name(node) in body_ops and _reads_only(node, twins):
                    results = set(node.outputs).difference(twins, site.outputs)
                    twins |= results
                    pending += results
        return False


def _reads_only(node: ir.Node, values: set[ir.Value]) -> bool:
    """Whether each input of a node is one of these values, or a constant."""
    for value in filter(None, node.inputs):
        is_constant = value.is_initializer() or op_name(value.producer()) == "Constant"
        if value not in values and not is_constant:
            return False
    return True


def body_of(function: ir.Function) -> bytes:
    """Returns a serialization that is equal for functions that differ only in their names."""
    proto = ir.serde.serialize_function(function)
    proto.ClearField("name")
    return proto.SerializeToString()
