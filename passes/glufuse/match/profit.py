"""Legal sites that would not pay. `everywhere` fuses them all the same."""

from __future__ import annotations

import onnx_ir as ir

from glufuse.match.facts import Facts, op_name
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
_WEIGHT_STEPS = ("Cast", "Identity", "Transpose")


def blocked_values(facts: Facts) -> set[ir.Value]:
    """The values that ONNX Runtime may hold in its blocked channel layout."""
    blocked: set[ir.Value] = set()
    for node in facts.nodes:
        name = op_name(node)
        if name in _STARTS_LAYOUT:
            ranks = (len(dims) for v in node.inputs[:2] if v and (dims := facts.shape(v)))
            if next(ranks, 4) == 4:
                blocked.update(node.outputs)
        elif name in _KEEPS_LAYOUT and not blocked.isdisjoint(node.inputs):
            blocked.update(node.outputs)
    return blocked


def why_unprofitable(facts: Facts, site: Site, blocked: set[ir.Value]) -> str | None:
    if site.kind != "CumSum" and not site.halves and not blocked.isdisjoint(site.inputs):
        return BLOCKED_LAYOUT_REASON
    if all(facts.is_constant(operand) for operand in site.operands):
        return "its inputs are constant, so ONNX Runtime computes it once when loading"
    return _why_scan_is_slower(facts, site) if site.kind == "CumSum" else None


def _why_scan_is_slower(facts: Facts, site: Site) -> str | None:
    sizes = [dim if isinstance(dim, int) else None for dim in facts.shape(site.inputs[0]) or ()]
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


def shared_weight(facts: Facts, site: Site, inside_blocks: set[ir.Node]) -> str | None:
    """The name of a weight that another reader would keep, beside the block's packed copy."""
    assert site.block is not None
    for weight in site.block.stored:
        pending = [weight.source]
        while pending:
            value = pending.pop()
            steps = {n for n in facts.readers(value) if op_name(n) in _WEIGHT_STEPS}
            if value.is_graph_output() or not inside_blocks >= set(facts.readers(value)) - steps:
                return weight.source.name
            pending.extend(step.outputs[0] for step in steps)
    return None
