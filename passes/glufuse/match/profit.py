"""What, around a legal site, keeps it from paying. Each family also has a rule of its own."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Container, Iterable

import onnx_ir as ir

from glufuse.facts import DEQUANTIZERS, Facts
from glufuse.families.elementwise import Elementwise
from glufuse.families.site import Site
from glufuse.formats import Matrix
from glufuse.formats.weights import WEIGHT_STEPS
from glufuse.graphs import op_name, subgraphs

# ONNX Runtime carries its blocked layout from a 2-D convolution or pool through these.
_STARTS_LAYOUT = {"AveragePool", "Conv", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"}
_STARTS_LAYOUT |= {"com.microsoft.FusedConv"}
_KEEPS_LAYOUT = {"Add", "BatchNormalization", "Cast", "Clip", "Concat", "Div", "Erf", "HardSigmoid"}
_KEEPS_LAYOUT |= {"HardSwish", "Identity", "LeakyRelu", "Mul", "Pad", "Relu", "Resize", "Sigmoid"}
_KEEPS_LAYOUT |= {"Gelu", "Sum", "Swish", "Tanh", "Upsample"}
_KEEPS_LAYOUT |= {"com.microsoft.Gelu", "com.microsoft.QuickGelu"}

# Any change in the last bit of their input can tip a value to the next 8-bit step.
_DYNAMIC_QUANTIZERS = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}
_ENDS_THE_WAY = {"Einsum", "FusedMatMul", "Gemm", "MatMul", "MatMulNBits", "Shape", "Size"}


_NEVER_FOLDED = {"Bernoulli", "DequantizeLinear", "Dropout", "Multinomial"}
_NEVER_FOLDED |= {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}


def is_blocked(site: Site, blocked: set[ir.Value]) -> bool:
    return isinstance(site, Elementwise) and not site.halves and not blocked.isdisjoint(site.inputs)


def blocked_values(facts: Facts, fused: Container[ir.Node]) -> set[ir.Value]:
    """The values that ONNX Runtime may hold in its blocked channel layout."""
    blocked: set[ir.Value] = set()
    for node in facts.nodes:
        name = "" if node in fused else op_name(node)
        if name in _STARTS_LAYOUT:
            ranks = (len(hint.dims) for v in node.inputs[:2] if v and (hint := facts.hint(v)))
            if next(ranks, 4) == 4:
                blocked.update(node.outputs)
        elif name in _KEEPS_LAYOUT and not blocked.isdisjoint(node.inputs):
            blocked.update(node.outputs)
    return blocked


def quantized_values(facts: Facts) -> set[ir.Value]:
    """The values that reach a dynamic quantizer with no matrix product on the way."""

    @functools.cache
    def quantizes(op: ir.OperatorIdentifier) -> bool:
        if op in facts.functions:
            return any(quantizes(node.op_identifier()) for node in facts.functions[op].all_nodes())
        return op[1] in _DYNAMIC_QUANTIZERS

    pending = [v for node in facts.nodes if quantizes(node.op_identifier()) for v in node.inputs]
    quantized: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value is None or value in quantized:
            continue
        quantized.add(value)
        if (node := value.producer()) and node.op_type not in _ENDS_THE_WAY:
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


def held_twice(facts: Facts, sites: Iterable[Site]) -> set[ir.Value]:
    """The stored tensors that another reader would keep, or that would be packed in two ways."""
    inside: set[ir.Node] = set()
    packings: dict[ir.Value, set[Matrix]] = defaultdict(set)
    for site in sites:
        inside.update(facts.work_of(site))
        for matrix in site.matrices:
            for weight in matrix.stored:
                packings[weight.source].add(matrix)
    twice = set()
    for source, matrices in packings.items():
        share = sum(matrix.width / matrix.stored_width for matrix in matrices)
        if share > 1 or _is_read_elsewhere(facts, source, inside):
            twice.add(source)
    return twice


def _is_read_elsewhere(facts: Facts, weight: ir.Value, inside: set[ir.Node]) -> bool:
    pending = [weight]
    while pending:
        value = pending.pop()
        steps = {node for node in facts.readers(value) if _passes_a_weight_on(node)}
        if value.is_graph_output() or not inside >= set(facts.readers(value)) - steps:
            return True
        pending.extend(step.outputs[0] for step in steps if step.inputs[0] is value)
    return False


def _passes_a_weight_on(node: ir.Node) -> bool:
    name = op_name(node)
    return name in (*WEIGHT_STEPS, *DEQUANTIZERS) or (name == "Max" and len(node.inputs) == 1)
