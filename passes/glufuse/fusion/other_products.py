"""The ops that multiply by weights and that no family takes, with their work for one row."""

from __future__ import annotations

from collections.abc import Callable

import onnx
import onnx_ir as ir

from glufuse.fusion.op_info import StockOp, Use, weights_at
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, optional
from glufuse.graph.refusals import Code, Refused

# In an op that we do not know, a stored tensor with more elements than this may be a weight.
_MAX_PARAMETER_SIZE = 64
# A standard op that is newer than this counts as unknown, unless it has a rule.
_NEWEST_KNOWN_OPSET = 24

# ONNX Runtime's ops that may read large stored tensors, but only as tables, scales or biases.
_WITHOUT_PRODUCTS = """
    BiasAdd BiasDropout BiasGelu BiasSplitGelu DequantizeLinear EmbedLayerNormalization FastGelu
    GatedRMSNorm GatherBlockQuantized GatherND GridSample GroupNorm MRotaryEmbedding Pad
    QEmbedLayerNormalization QLinearAdd QLinearConcat QLinearMul QLinearWhere QuantizeLinear
    RelativePositionBias RotaryEmbedding SkipGroupNorm SkipLayerNormalization
    SkipSimplifiedLayerNormalization TorchEmbedding
"""
_KNOWN = {f"{ops.MICROSOFT}.{name}" for name in _WITHOUT_PRODUCTS.split()}
_KNOWN |= {"LayerNormalization", "SimplifiedLayerNormalization"}


def _chosen_groups(use: Use) -> float:
    """Each row meets as many of the matrices as it has indices."""
    weights, indices = (optional(use.node, index) for index in (1, 2))
    groups = ((weights and use.facts.shape(weights)) or (None,))[0]
    chosen = ((indices and use.facts.shape(indices)) or (None,))[-1]
    return use.size(1) / (groups or 1) * (chosen or 1)


def _in_attribute(name: str) -> Callable[[Use], float]:
    return lambda use: len(use.node.attributes.get_floats(name, ()))


_COUNTS: dict[str, Callable[[Use], float | None]] = {
    "GRU": weights_at(1, 2),
    "GroupedMatMul": _chosen_groups,
    "LSTM": weights_at(1, 2),
    "RNN": weights_at(1, 2),
    "ai.onnx.ml.LinearClassifier": _in_attribute("coefficients"),
    "ai.onnx.ml.LinearRegressor": _in_attribute("coefficients"),
    "ai.onnx.ml.SVMClassifier": _in_attribute("support_vectors"),
    "ai.onnx.ml.SVMRegressor": _in_attribute("support_vectors"),
    f"{ops.MICROSOFT}.AttnLSTM": weights_at(1, 2, 8, 13),
    f"{ops.MICROSOFT}.CDist": weights_at(0, 1),
    f"{ops.MICROSOFT}.DynamicQuantizeLSTM": weights_at(1, 2),
    f"{ops.MICROSOFT}.GatedRelativePositionBias": lambda use: (
        use.size(3) * use.attribute("num_heads")
    ),
    f"{ops.MICROSOFT}.HyperConnectionLowRankMix": weights_at(2, 3, 4),
    f"{ops.MICROSOFT}.MoEGroupRouter": weights_at(2),
}
# The report lists each under its op type, without the domain.
STOCK_OPS = {name: StockOp(name.rpartition(".")[2], count) for name, count in _COUNTS.items()}


def unknown_op(facts: Facts, node: ir.Node) -> StockOp | None:
    """Describes an op that we do not know, which may multiply by any large tensor that it holds.

    Returns None for ONNX's own ops, and for those that are known to hold no product.
    """
    is_standard = node.domain == "" and onnx.defs.has(node.op_type, _NEWEST_KNOWN_OPSET, "")
    if is_standard or op_name(node) in _KNOWN:
        return None
    is_call = node.domain != ops.DOMAIN and node.op_identifier() in facts.functions
    return StockOp(node.op_type, _count_call if is_call else _count_unknown, _why_unknown)


def _count_unknown(use: Use) -> float | None:
    sizes = [use.size(index) for index in range(len(use.node.inputs)) if use.is_weight(index)]
    for attribute in use.node.attributes.values():
        if attribute.type == ir.AttributeType.TENSOR:
            sizes.append(attribute.as_tensor().size)
    return sum(size for size in sizes if size > _MAX_PARAMETER_SIZE) or None


def _count_call(use: Use) -> float:
    """Counts a call of a function that could not be inlined.

    It never returns None: such a function may hold anything, so the report always lists it.
    """
    return _count_unknown(use) or 0


def _why_unknown(use: Use) -> Refused:
    if use.node.domain != ops.DOMAIN and use.node.op_identifier() in use.facts.functions:
        return Refused(Code.UNKNOWN_OP, "its function has another opset, so it was not searched")
    reason = f"{op_name(use.node)} is an unknown op, so its work is a guess from its weights' size"
    return Refused(Code.UNKNOWN_OP, reason)
