"""Giving each distinct fallback body in a model a name of its own, from its op's pool."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from glufuse.fusion.replacement import Replacement
from glufuse.fusion.site import Pool
from glufuse.graph import ops
from glufuse.graph.refusals import Code, Refused


class OpNames:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._bodies: dict[str, bytes | None] = {}  # the body of each op name that is taken
        for node in model.graph.all_nodes():
            if node.domain == ops.DOMAIN:
                self._bodies[node.op_type] = None
        for (domain, name, _), function in model.functions.items():
            if domain == ops.DOMAIN:
                self._bodies[name] = body_of(function)

    def assign(self, replacement: Replacement) -> Replacement:
        """Returns the replacement with an op name from its pool, if it has a pool.

        Equal bodies share a name. Raises Refused if the pool has no name left.
        """
        pool = replacement.spec.op
        if not isinstance(pool, Pool):
            return replacement
        body = body_of(replacement.function(self._model))
        equal = [name for name in pool.names if self._bodies.get(name) == body]
        free = [name for name in pool.names if name not in self._bodies]
        if not equal and not free:
            reason = f"the model already has {pool.size} other forms of {pool.base}, the maximum"
            raise Refused(Code.VARIANT, reason)
        name = (equal or free)[0]
        self._bodies[name] = body
        return dataclasses.replace(replacement, op=name)


def body_of(function: ir.Function) -> bytes:
    """Returns a serialization that is equal for functions that differ only in their names."""
    proto = ir.serde.serialize_function(function)
    proto.ClearField("name")
    return proto.SerializeToString()
