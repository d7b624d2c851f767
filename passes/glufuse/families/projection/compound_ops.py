"""Decomposes the ops of ONNX Runtime that hold parts of several sites.

SkipLayerNormalization and SkipSimplifiedLayerNormalization are one site's bias and residual, and a
normalization that this site or the next may take in.
MatMulNBitsMlp is a residual, a normalization, and an MLP without its down projection.
"""

from __future__ import annotations

import onnx_ir as ir

from glufuse.families.projection.match_norm import DEFAULT_EPSILON
from glufuse.fusion.family import Decomposition
from glufuse.fusion.options import Options
from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, has_output, optional
from glufuse.graph.shapes.constants import stored_tensor
from glufuse.weights.affine import PRODUCTS

_SKIP_EPSILON = 1e-12
_FIRST_OPSET_WITH_LAYER_NORMALIZATION = 17


def _stored_type(value: ir.Value | None) -> ir.DataType | None:
    tensor = stored_tensor(value) if value else None
    return None if tensor is None else tensor.dtype


def _epsilon(op: Body, node: ir.Node, default: float) -> ir.Value:
    return op.number(node.attributes.get_float("epsilon", default))


def _skip_normalization(
    facts: Facts, options: Options, op: Body, node: ir.Node
) -> dict[int, ir.Value] | None:
    """A node with a bias is left whole, because versions of ONNX Runtime differ on its meaning."""
    x, skip, weights = (optional(node, index) for index in range(3))
    is_plain = not any(node.inputs[3:]) and not has_output(node, 1) and not has_output(node, 2)
    if not (x and skip and weights and is_plain) or _stored_type(weights) != ops.FLOAT32:
        return None
    total = op.Add(x, skip)
    return {0: op.normalize(total, weights, _epsilon(op, node, _SKIP_EPSILON)), 3: total}


def _skip_layer_normalization(
    facts: Facts, options: Options, op: Body, node: ir.Node
) -> dict[int, ir.Value] | None:
    x, skip, weights, shift, bias = (optional(node, index) for index in range(5))
    if not (x and skip and weights) or has_output(node, 1) or has_output(node, 2):
        return None
    dtype = facts.dtype(weights)
    if dtype not in (ops.FLOAT32, ops.FLOAT16) or node.attributes.keys() - {"epsilon"}:
        return None
    # The bias goes with the product, whichever of the two inputs that is.
    if op_name(skip.producer()) in PRODUCTS and op_name(x.producer()) not in PRODUCTS:
        x, skip = skip, x
    total = op.Add(op.Add(x, bias) if bias else x, skip)
    operands = [total, weights, shift]
    if dtype == ops.FLOAT16:
        operands = [value and op.widen(value) for value in operands]
    epsilon = node.attributes.get_float("epsilon", _SKIP_EPSILON)
    if op.opset >= _FIRST_OPSET_WITH_LAYER_NORMALIZATION:
        result = op.LayerNormalization(*filter(None, operands), epsilon=epsilon)
    else:
        rows, scale = filter(None, operands[:2])
        result = op.normalize_layer(rows, scale, operands[2], op.number(epsilon))
    return {0: op.Cast(result, to=int(dtype)) if dtype == ops.FLOAT16 else result, 3: total}


def _four_bit_mlp(
    facts: Facts, options: Options, op: Body, node: ir.Node
) -> dict[int, ir.Value] | None:
    x, skip, weights, *stored = (optional(node, index) for index in range(9))
    dtype, attributes = _stored_type(stored[1]), node.attributes
    is_whole = x and all(stored[index] for index in (0, 1, 3, 4)) and len(node.inputs) <= 9
    if not x or not is_whole or not dtype or attributes.get_string("activation") != "silu":
        return None
    if (skip and not weights) or (has_output(node, 1) and not skip):
        return None
    results = {}
    if skip:
        x = results[1] = op.Add(x, skip)
    if weights and dtype == ops.FLOAT32:
        x = op.normalize(x, weights, _epsilon(op, node, DEFAULT_EPSILON))
    elif weights:
        wide = op.normalize(op.widen(x), op.widen(weights), _epsilon(op, node, DEFAULT_EPSILON))
        x = op.Cast(wide, to=int(dtype))
    sizes = {
        name: attributes.get_int(name, 0) for name in ("K", "N", "block_size", "accuracy_level")
    }
    sizes["bits"] = attributes.get_int("bits", 4)
    projected = []
    for codes, scales, bias in (stored[:3], stored[3:]):
        product = op.MatMulNBits(x, codes, scales, domain=ops.MICROSOFT, **sizes)
        projected.append(op.Add(product, bias) if bias else product)
    gate, value = projected
    return {**results, 0: op.Mul(op.Mul(gate, op.Sigmoid(gate)), value)}


COMPOUND_OPS: dict[str, Decomposition] = {
    f"{ops.MICROSOFT}.SkipLayerNormalization": _skip_layer_normalization,
    f"{ops.MICROSOFT}.SkipSimplifiedLayerNormalization": _skip_normalization,
    f"{ops.MICROSOFT}.MatMulNBitsMlp": _four_bit_mlp,
}
