"""How much of a model's work is fused, and how large its weights are."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import onnx_ir as ir

from glufuse import layouts, ops
from glufuse.facts import Facts
from glufuse.graphs import op_name, subgraphs

# In any domain. Each multiplies a row, or a pixel's window, by all of its weights.
_PRODUCTS = {"Attention", "Einsum", "FusedGemm", "FusedMatMul", "Gemm", "MatMul", "MatMulNBits"}
_PRODUCTS |= {"DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat", "QAttention"}
_PRODUCTS |= {"QGemm", "QLinearMatMul", "DynamicQuantizeLSTM", "GRU", "LSTM", "RNN", "MoE", "QMoE"}
_PRODUCTS |= {"Conv", "ConvInteger", "ConvTranspose", "FusedConv", "QLinearConv"}
_POOL_ALL = {"GlobalAveragePool", "GlobalAveragePooling", "GlobalMaxPool", "ReduceMean"}
# One pixel of an image of the usual size.
_POOLED_AREA = 1 / 224**2
_FIRST_PIECE = 5  # among the inputs of our convolutions


class Work(NamedTuple):
    """Multiply-adds with weights, for one token or one pixel of the input."""

    fused: float
    total: float


def measure_work(facts: Facts) -> Work:
    areas: dict[ir.Value, float] = {}  # the rows of each value, for one of the input
    stored: set[ir.Value] = set()
    fused = total = 0.0
    multiplying = {
        name
        for name, function in facts.functions.items()
        if any(node.op_type in _PRODUCTS for node in function.all_nodes())
    }
    for node in facts.nodes:
        inputs = list(filter(None, node.inputs))
        stored.update(value for value in inputs if value.is_initializer())
        if stored.issuperset(inputs) and not subgraphs(node):
            stored.update(node.outputs)
            continue
        read = [value for value in inputs if value not in stored]
        area = _area(facts, node, {value: areas.get(value, 1.0) for value in read})
        areas |= dict.fromkeys(node.outputs, area)
        if node.domain == ops.DOMAIN:
            work = area * _fused_weights(facts, node)
            fused, total = fused + work, total + work
        elif node.op_type == "MatMulNBits":
            total += area * node.attributes.get_int("K", 0) * node.attributes.get_int("N", 0)
        elif node.op_type in _PRODUCTS or node.op_identifier() in multiplying:
            total += area * sum(_matrix_size(facts, value) for value in inputs if value in stored)
    return Work(fused, total)


def _area(facts: Facts, node: ir.Node, inputs: dict[ir.Value, float]) -> float:
    area = max(inputs.values(), default=1.0)
    if op_name(node) in ("Shape", "Size"):
        return 0
    if node.op_type in _POOL_ALL:
        return min(area, _POOLED_AREA)
    if node.domain == ops.DOMAIN and (repeats := node.attributes.get_tensor("upsampling_0")):
        piece = node.inputs[_FIRST_PIECE]
        area = (inputs.get(piece, area) if piece else area) * repeats.numpy().item() ** 2
    strides = node.attributes.get("strides")
    if strides is not None and strides.type == ir.AttributeType.INTS:
        step = max(math.prod(strides.as_ints()), 1)
        return area * step if node.op_type == "ConvTranspose" else area / step
    return area * math.prod(layouts.nearest_scales(facts, node) or ())


def _matrix_size(facts: Facts, value: ir.Value) -> int:
    sizes = facts.shape(value) or ()
    return math.prod(size or 0 for size in sizes) if len(sizes) > 1 else 0


def _fused_weights(facts: Facts, node: ir.Node) -> int:
    def size(name: str) -> int:
        return node.attributes.get_int(name, 0)

    if ops.convolves(node.op_type):
        return sum(_matrix_size(facts, weights) for weights in node.inputs[:1] if weights)
    if "normalizes" not in node.attributes:  # version 1's MLPs, or an op with no product
        return size("hidden_size") * (2 * size("input_size") + size("output_size"))
    sizes = (size(f"depth_{index}") * size(f"width_{index}") for index in itertools.count())
    return sum(itertools.takewhile(bool, sizes))


def weight_bytes(model: ir.Model) -> int:
    tensors = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    for node in model.graph.all_nodes():
        if op_name(node) == "Constant":
            tensors.append(node.attributes.get_tensor("value"))
    distinct = {id(tensor): tensor for tensor in tensors if tensor is not None}
    return sum(t.nbytes for t in distinct.values() if t.dtype != ir.DataType.STRING)
