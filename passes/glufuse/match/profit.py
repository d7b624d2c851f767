"""Legal sites that would not pay. `everywhere` fuses them all the same."""

from __future__ import annotations

import functools

import onnx_ir as ir

from glufuse.graphs import op_name, subgraphs
from glufuse.match.facts import CASTS, Facts
from glufuse.match.sites import Site
from glufuse.tiling.planner import product

BLOCKED_LAYOUT_REASON = (
    "it sits in ONNX Runtime's blocked convolution layout, which a custom node would break; "
    "--this-cpu fuses it"
)

# ONNX Runtime carries its blocked layout from a 2-D convolution or pool through these.
_STARTS_LAYOUT = {"AveragePool", "Conv", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"}
_STARTS_LAYOUT |= {"com.microsoft.FusedConv"}
_KEEPS_LAYOUT = {"Add", "BatchNormalization", "Cast", "Clip", "Concat", "Div", "Erf", "HardSigmoid"}
_KEEPS_LAYOUT |= {"HardSwish", "Identity", "LeakyRelu", "Mul", "Pad", "Relu", "Resize", "Sigmoid"}
_KEEPS_LAYOUT |= {"Gelu", "Sum", "Swish", "Tanh", "Upsample"}
_KEEPS_LAYOUT |= {"com.microsoft.Gelu", "com.microsoft.QuickGelu"}

# Below these, measured against ONNX Runtime's CumSum, ours is no faster. Down columns its own
# float32 scan is vectorized, so only threads gain; by bits of an element: (columns, elements).
_LEAST_SCAN_LENGTH = 16
_LEAST_SCAN_ELEMENTS = 1024
_LEAST_COLUMN_SCAN = {16: (64, _LEAST_SCAN_ELEMENTS), 32: (256, 1 << 18)}
_WEIGHT_STEPS = (*CASTS, "Transpose")

# Any change in the last bit of their input can tip a value to the next 8-bit step.
_DYNAMIC_QUANTIZERS = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}
_ENDS_THE_WAY = {"Einsum", "FusedMatMul", "Gemm", "MatMul", "MatMulNBits", "Shape", "Size"}


def is_blocked(site: Site, blocked: set[ir.Value]) -> bool:
    return site.kind != "CumSum" and not site.halves and not blocked.isdisjoint(site.inputs)


def blocked_values(facts: Facts) -> set[ir.Value]:
    """The values that ONNX Runtime may hold in its blocked channel layout."""
    blocked: set[ir.Value] = set()
    for node in facts.nodes:
        name = op_name(node)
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


def why_unprofitable(facts: Facts, site: Site, quantized: set[ir.Value]) -> str | None:
    if all(facts.is_constant(operand) for operand in site.operands):
        return "its inputs are constant, so ONNX Runtime computes it once when loading"
    if site.kind == "CumSum":
        return _why_scan_is_slower(facts, site)
    if site.gate and site.output in quantized:
        return "it feeds a dynamic quantizer, so it would gain little and change predictions"
    read = {
        v for node in facts.between(site.operands, site.output) for v in facts.data_inputs(node)
    }
    if site.inputs[0] not in {facts.through_casts(value, site.dtype) for value in read}:
        return "its activation is also its value, so no work would be saved"
    return None


def _why_scan_is_slower(facts: Facts, site: Site) -> str | None:
    hint = facts.hint(site.inputs[0])
    sizes = hint.sizes if hint else [None] * site.assumed_rank
    axis = int(site.attributes["axis"]) % len(sizes)
    length, inner, count = sizes[axis], product(sizes[axis + 1 :]), product(sizes)
    if inner == 1:
        narrow, least = (length or _LEAST_SCAN_LENGTH) < _LEAST_SCAN_LENGTH, _LEAST_SCAN_ELEMENTS
    else:
        columns, least = _LEAST_COLUMN_SCAN[site.dtype.bitwidth]
        narrow = (inner or 0) < columns
    if narrow:
        return "its rows are not known to be long enough for vectors to be faster"
    return "it is too small to get faster" if (count or least) < least else None


def is_read_elsewhere(facts: Facts, weight: ir.Value, inside_blocks: set[ir.Node]) -> bool:
    """Whether another reader would keep a weight, beside the blocks' packed copy."""
    pending = [weight]
    while pending:
        value = pending.pop()
        steps = {node for node in facts.readers(value) if op_name(node) in _WEIGHT_STEPS}
        if value.is_graph_output() or not inside_blocks >= set(facts.readers(value)) - steps:
            return True
        pending.extend(step.outputs[0] for step in steps if step.inputs[0] is value)
    return False
