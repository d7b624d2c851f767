"""The outputs of ONNX Runtime's own ops and of ours, for which ONNX has no rule."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from glufuse import ops
from glufuse.graphs import op_name
from glufuse.shapes.known import Dims, Known

# Gives the first outputs of a node.
Rule = Callable[[ir.Node, Sequence[Known]], list[Known]]
# Their first input has the type of their output, which shows it even after an unknown op.
TYPED_BY_WEIGHTS = (f"{ops.MICROSOFT}.FusedMatMul", f"{ops.MICROSOFT}.MatMulNBits")


def infer(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    if node.domain == ops.BLOCKED_LAYOUT:
        return [Known(ops.FLOAT32, (None,) * 4)]
    rule = _fused if node.domain == ops.DOMAIN else _RULES.get(op_name(node))
    return rule(node, inputs) if rule else []


def _ending_in(x: Known, width: int | None) -> Known:
    return x.with_dims((*x.dims[:-1], width) if x.dims else None)


def _like_input(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    return [inputs[0].with_dims(inputs[0].dims)]


def _skip_normalization(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    """The fourth output is the sum that it normalizes."""
    (result,) = _like_input(node, inputs)
    return [result, Known(), Known(), result]


def _attention(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    dims = inputs[0].dims
    return [inputs[0].with_dims((*dims[:2], None) if dims and len(dims) >= 3 else None)]


def _with_width(result: Known, width: int | str | None) -> Known:
    return _ending_in(result, width if isinstance(width, int) else None)


def _present(past: Known) -> Known:
    """A cache of [batch, head, position, depth], after some positions are appended."""
    dims = past.dims
    return past.with_dims((*dims[:2], None, dims[3]) if dims and len(dims) == 4 else None)


def _group_query(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    (result,), width = _attention(node, inputs), (inputs[0].dims or (None,))[-1]
    if node.inputs[1] is None and isinstance(width, int):  # the keys and values are packed with it
        heads, shared = (node.attributes.get_int(name, 0) for name in ("num_heads", "kv_num_heads"))
        width = width // (heads + 2 * shared) * heads
    return [_with_width(result, width), *map(_present, inputs[3:5])]


def _multi_head(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    """The result is as wide as the values, which have their heads merged or apart."""
    (result,), values = _attention(node, inputs), inputs[2].sizes if len(inputs) > 2 else None
    if values and len(values) == 4 and values[1] and values[3]:
        return [_with_width(result, values[1] * values[3])]
    return [_with_width(result, values[2] if values and len(values) == 3 else None)]


def _embedding(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    tokens = inputs[0].dims or (None, None)
    result = inputs[2].with_dims((*tokens, (inputs[2].dims or (None,))[-1]))
    return [result, Known(), result]


def _quantized_gather(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    table, indices, scales = inputs[:3]
    if table.dims is None or indices.dims is None or node.attributes.get_int("gather_axis"):
        return [Known(scales.dtype)]
    rest: list[int | str | None] = list(table.dims[1:])
    if table.dtype == ir.DataType.UINT8 and rest:  # of which each holds several values
        count = 8 // node.attributes.get_int("bits", 4)
        rest[-1] = rest[-1] * count if isinstance(rest[-1], int) else None
    return [Known(scales.dtype, (*indices.dims, *rest))]


def _quantized_product(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    """MatMulBnb4 alone can take its matrix the other way round."""
    is_flipped = node.op_type == "MatMulBnb4" and not node.attributes.get_int("transB", 1)
    width = node.attributes.get_int("K" if is_flipped else "N")
    return [_ending_in(Known(inputs[2].dtype, inputs[0].dims), width)]


def _product(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    """Rows times a matrix. An integer product has the type of its scale, the third input."""
    x, matrix = inputs[:2]
    result = Known(inputs[2].dtype if len(inputs) > 2 else x.dtype or matrix.dtype)
    moves_rows = any(map(node.attributes.get_int, ("transA", "transBatchA", "transBatchB")))
    if moves_rows or matrix.sizes is None or len(matrix.sizes) != 2:
        return [result]
    width = matrix.sizes[0 if node.attributes.get_int("transB") else 1]
    return [_ending_in(result.with_dims(x.dims), width)]


def _same_rank(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    dims = inputs[0].dims
    return [inputs[0].with_dims(dims and (None,) * len(dims))]


def _same_type(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    return [inputs[0].with_dims(None)]


def _scaled(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    """The shape of the input, in the type of its scale."""
    return [Known(inputs[1].dtype, inputs[0].dims)]


def _halved(x: Known, axis: int) -> Dims | None:
    if x.dims is None:
        return None
    dims, size = list(x.dims), x.dims[axis]
    dims[axis] = size // 2 if isinstance(size, int) else None
    return tuple(dims)


def _swiglu(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    is_packed = len(node.inputs) < 2 or node.inputs[1] is None
    return [inputs[0].with_dims(_halved(inputs[0], -1) if is_packed else inputs[0].dims)]


def _projected(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    """The outputs have the widths of the last matrices."""
    widths: list[int] = []
    while width := node.attributes.get_int(f"width_{len(widths)}"):
        widths.append(width)
    results = [_ending_in(inputs[0], width) for width in widths[-len(node.outputs) :]]
    if node.attributes.get_int("adds_residual"):
        return [results[0].with_dims(_broadcast(results[0].dims, inputs[2].dims))]
    return results


def _broadcast(first: Dims | None, second: Dims | None) -> Dims | None:
    if first is None or second is None:
        return None
    dims = []
    for a, b in itertools.zip_longest(first[::-1], second[::-1], fillvalue=1):
        fixed = [size for size in (a, b) if isinstance(size, int) and size != 1]
        dims.append(fixed[0] if fixed else a if b in (1, a) else b if a == 1 else None)
    return tuple(dims[::-1])


def _fused_attention(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    if "kv_num_heads" in node.attributes:
        past = inputs[1 if node.op_type.startswith("Packed") else 3]
        return [*_attention(node, inputs), *[past.with_dims((None,) * 4)] * 2]
    rank = len(node.attributes.get_ints("output_axes") or ())
    shape = node.attributes.get_tensor("output_shape")
    sizes = [size or None for size in shape.numpy().tolist()] if shape else []
    if len(sizes) == rank and inputs[2].dims and len(inputs[2].dims) == rank:
        sizes[-1] = inputs[2].dims[-1]
    presents = [past.with_dims((None,) * rank) for past in inputs[6:]]
    return [Known(ops.FLOAT32, tuple(sizes) or None), *presents]


def _fused(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    attributes, x = node.attributes, inputs[0]
    result = Known(ir.DataType(attributes.get_int("T", 0)) or None)
    if "output_axes" in attributes or "kv_num_heads" in attributes:
        return _fused_attention(node, inputs)
    if ops.convolves(node.op_type):
        return [result.with_dims((None, None, None, (x.dims or (None,))[0]))]
    if ops.pools(node.op_type):
        return [result.with_dims((None, None, None, (x.dims or (None,))[-1]))]
    if "normalizes" in attributes:
        return _projected(node, inputs)
    if "depth_0" in attributes:
        depth = attributes.get_int("depth_0")
        return [result.with_dims(None if x.dims is None else (*x.dims, depth))]
    if "output_size" in attributes:
        return [_ending_in(result.with_dims(x.dims), attributes.get_int("output_size"))]
    if "gate_slice" in attributes:
        return [result.with_dims(_halved(x, attributes.get_int("axis", -1)))]
    # Two inputs broadcast, so only what they have in common is proved.
    dims = x.join(inputs[-1]).dims
    if "keepdims" in attributes:
        dims = dims and (1,) * len(dims) if attributes.get_int("keepdims") else ()
    return [result.with_dims(dims)]


_MICROSOFT_RULES: dict[str, Rule] = {
    "Attention": _attention,
    "BiasAdd": _like_input,
    "BiasGelu": _like_input,
    "BiasSplitGelu": _same_rank,
    "CausalConvWithState": _same_type,
    "DequantizeLinear": _scaled,
    "DynamicQuantizeMatMul": _product,
    "EmbedLayerNormalization": _embedding,
    "FastGelu": _like_input,
    "FusedConv": _same_rank,
    "FusedGemm": _same_rank,
    "FusedMatMul": _product,
    "GatedRMSNorm": _like_input,
    "GatherBlockQuantized": _quantized_gather,
    "Gelu": _like_input,
    "GemmFastGelu": _same_type,
    "GroupNorm": _like_input,
    "GroupQueryAttention": _group_query,
    "LinearAttention": _same_type,
    "MatMulBnb4": _quantized_product,
    "MatMulIntegerToFloat": _product,
    "MatMulNBits": _quantized_product,
    "MoE": _like_input,
    "MultiHeadAttention": _multi_head,
    "QMoE": _like_input,
    "QuickGelu": _like_input,
    "RotaryEmbedding": _like_input,
    "ScaledSiLU": _like_input,
    "SkipGroupNorm": _like_input,
    "SkipLayerNormalization": _skip_normalization,
    "SkipSimplifiedLayerNormalization": _skip_normalization,
    "SwiGLU": _swiglu,
    "TransposeMatMul": _product,
}
_RULES = {f"{ops.MICROSOFT}.{name}": rule for name, rule in _MICROSOFT_RULES.items()}
# ONNX Runtime has these in the standard domain, at every opset.
_RULES |= {"LayerNormalization": _scaled, "SimplifiedLayerNormalization": _scaled}
