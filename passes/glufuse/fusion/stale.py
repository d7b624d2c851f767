"""Sizes that a file declares and that no longer hold, as after its batch was made dynamic.

ONNX Runtime plans its buffers by them. The original may run by luck, and another graph not.
"""

from __future__ import annotations

import onnx_ir as ir

from glufuse.graph.facts import Facts
from glufuse.graph.shapes.known import declared_dims


def forget_stale_sizes(model: ir.Model, facts: Facts) -> None:
    """Drops all unproved sizes from `value_info`, if one of them looks stale.

    Otherwise they stay, since they help ONNX Runtime to optimize.
    """
    inner = [v for node in facts.nodes for v in node.outputs if v.shape and not v.is_graph_output()]
    is_dynamic = any(s is None or None in s for s in map(facts.shape, model.graph.inputs))
    if not any(_looks_stale(facts, value, is_dynamic) for value in inner):
        return
    for value in inner:
        declared, proved = declared_dims(value) or (), facts.shape(value)
        if proved is None or len(proved) != len(declared):
            proved = (None,) * len(declared)
        pairs = zip(declared, proved, strict=True)
        value.shape = ir.Shape([size if isinstance(dim, int) else dim for dim, size in pairs])


def _looks_stale(facts: Facts, value: ir.Value, is_dynamic: bool) -> bool:
    """Whether a value declares a fixed size that is probably out of date.

    That is so if inference finds another size or a symbolic one there, or if the model is dynamic
    and the fixed size is an unproved first axis, where a batch would be.
    """
    declared, hint = declared_dims(value) or (), facts.hint(value)
    if hint and any(
        isinstance(a, int) and a != b for a, b in zip(declared, hint.dims, strict=False)
    ):
        return True
    if not is_dynamic or not isinstance(declared[0], int):
        return False
    proved = facts.shape(value)
    return not proved or proved[0] is None
