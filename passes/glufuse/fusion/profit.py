"""Finding the surroundings in which a legal site would not pay.

Each family also has a rule of its own, in `Site.why_unprofitable`.
"""

from __future__ import annotations

import functools

import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.editing import subgraphs
from glufuse.graph.facts import Facts

_ENDS_THE_SEARCH = {"Einsum", "FusedMatMul", "Gemm", "MatMul", "MatMulNBits", "Shape", "Size"}


_NEVER_FOLDED = {"Bernoulli", "DequantizeLinear", "Dropout", "Multinomial"}
_NEVER_FOLDED |= {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}


def quantized_values(facts: Facts) -> set[ir.Value]:
    """The values that reach a dynamic quantizer with no matrix product on the way."""

    @functools.cache
    def quantizes(op: ir.OperatorIdentifier) -> bool:
        if op in facts.functions:
            return any(quantizes(node.op_identifier()) for node in facts.functions[op].all_nodes())
        return op[1] in ops.DYNAMIC_QUANTIZERS

    pending = [v for node in facts.nodes if quantizes(node.op_identifier()) for v in node.inputs]
    quantized: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value is None or value in quantized:
            continue
        quantized.add(value)
        if (node := value.producer()) and node.op_type not in _ENDS_THE_SEARCH:
            pending += [*node.inputs, *(v for body in subgraphs(node) for v in body.outputs)]
    return quantized


def folded_values(facts: Facts) -> set[ir.Value]:
    """The values that ONNX Runtime computes once, as it loads the model."""
    folded: set[ir.Value] = set()
    for node in facts.nodes:
        inputs = list(filter(None, node.inputs))
        folded.update(v for v in inputs if v.producer() is None and facts.is_constant(v))
        is_plain = not node.domain and node.op_type not in _NEVER_FOLDED and not subgraphs(node)
        if is_plain and folded.issuperset(inputs):
            folded.update(node.outputs)
        else:
            folded.update(v for v in node.outputs if facts.constant(v) is not None)
    return folded
