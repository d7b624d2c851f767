"""The outputs of ONNX Runtime's own ops, for which ONNX has no rule."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.shapes.known import Dims, Known, ShapeRule

# The first input of these ops has the type of their output. That reveals its type even if it comes
# from an unknown op.
TYPED_BY_WEIGHTS = (f"{ops.MICROSOFT}.FusedMatMul", f"{ops.MICROSOFT}.MatMulNBits")


def infer(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    if node.domain == ops.BLOCKED_LAYOUT:
        return [Known(ops.FLOAT32, (None,) * 4)]
    rule = _RULES.get(op_name(node))
    return rule(node, inputs) if rule else []


def with_last_size(x: Known, width: int | None) -> Known:
    return x.with_dims((*x.dims[:-1], width) if x.dims else None)


def like_input(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    return [inputs[0].with_dims(inputs[0].dims)]


def _skip_normalization(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    """The result and the fourth output, the sum that is normalized, are both like the input."""
    (result,) = like_input(node, inputs)
    return [result, Known(), Known(), result]


def attention_result(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    dims = inputs[0].dims
    return [inputs[0].with_dims((*dims[:2], None) if dims and len(dims) >= 3 else None)]


def _with_width(result: Known, width: int | str | None) -> Known:
    return with_last_size(result, width if isinstance(width, int) else None)


def _present(past: Known) -> Known:
    """Returns a cache of [batch, head, position, head_dim] after some positions are appended."""
    dims = past.dims
    return past.with_dims((*dims[:2], None, dims[3]) if dims and len(dims) == 4 else None)


def declared_head_dim(node: ir.Node, *, is_packed: bool) -> int | None:
    """Returns an attention node's head_dim from the declared width of its queries, or None.

    With `is_packed`, that input holds the keys and the values too.
    """
    query, heads = node.inputs[0], node.attributes.get_int("num_heads", 0)
    if not (heads and query and query.shape and isinstance(width := query.shape[-1], int)):
        return None
    if is_packed:
        heads += 2 * node.attributes.get_int("kv_num_heads", heads)
    return width // heads


def sliding_cache_window(node: ir.Node) -> int | None:
    """Returns the window of a GroupQueryAttention whose cache keeps only the latest positions."""
    window = node.attributes.get_int("local_window_size", -1)
    return window if window > 0 and node.attributes.get_int("sliding_window_cache") else None


def _group_query(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    (result,), width = attention_result(node, inputs), (inputs[0].dims or (None,))[-1]
    if node.inputs[1] is None and isinstance(width, int):  # the keys and values are packed with it
        heads, shared = (node.attributes.get_int(name, 0) for name in ("num_heads", "kv_num_heads"))
        width = width // (heads + 2 * shared) * heads
    return [_with_width(result, width), *map(_present, inputs[3:5])]


def _multi_head(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    """The result is as wide as the values, which have their heads merged or apart."""
    (result,), values = attention_result(node, inputs), inputs[2].sizes if len(inputs) > 2 else None
    if values and len(values) == 4 and values[1] and values[3]:
        return [_with_width(result, values[1] * values[3])]
    return [_with_width(result, values[2] if values and len(values) == 3 else None)]


def _causal_convolution(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    (result,) = like_input(node, inputs)
    if node.attributes.get_int("input_channels"):
        return [result.with_dims(None)]
    return [result, result.with_dims(inputs[3].dims if len(inputs) > 3 else None)]


def linear_attention(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    """The result has a head for each query head or for each state, whichever are more."""
    queries, states = (node.attributes.get_int(f"{x}_num_heads", 0) for x in ("q", "kv"))
    (result,), width = attention_result(node, inputs), (inputs[2].sizes or (None,))[-1]
    result = _with_width(result, width and width // states * max(queries, states))
    if node.attributes.get_int("state_window"):
        return [result]
    key_width = (inputs[0].sizes or (None,))[-1]
    batch, sizes = (
        (result.dims or (None,))[0],
        (key_width and key_width // queries, width and width // states),
    )
    return [result, result.with_dims((batch, states, *sizes))]


def _embedding(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    tokens = inputs[0].dims or (None, None)
    result = inputs[2].with_dims((*tokens, (inputs[2].dims or (None,))[-1]))
    return [result, Known(ir.DataType.INT32, tokens[:1]), result]


def _quantized_gather(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    table, indices, scales = inputs[:3]
    if table.dims is None or indices.dims is None or node.attributes.get_int("gather_axis"):
        return [Known(scales.dtype)]
    rest: list[int | str | None] = list(table.dims[1:])
    if table.dtype == ir.DataType.UINT8 and rest:  # each byte holds several values
        count = 8 // node.attributes.get_int("bits", 4)
        rest[-1] = rest[-1] * count if isinstance(rest[-1], int) else None
    return [Known(scales.dtype, (*indices.dims, *rest))]


def _quantized_product(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    """The result is N wide, or K wide for a MatMulBnb4 that takes its matrix untransposed."""
    is_flipped = node.op_type == "MatMulBnb4" and not node.attributes.get_int("transB", 1)
    width = node.attributes.get_int("K" if is_flipped else "N")
    return [with_last_size(Known(inputs[2].dtype, inputs[0].dims), width)]


def _product(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    """Infers rows times a matrix. An integer product has the type of its scale, the third input."""
    x, matrix = inputs[:2]
    result = Known(inputs[2].dtype if len(inputs) > 2 else x.dtype or matrix.dtype)
    moves_rows = any(map(node.attributes.get_int, ("transA", "transBatchA", "transBatchB")))
    if moves_rows or matrix.sizes is None or len(matrix.sizes) != 2:
        ranks = len(x.sizes or ()), len(matrix.sizes or ())
        return [result.with_dims((None,) * max(ranks)) if min(ranks) > 1 else result]
    width = matrix.sizes[0 if node.attributes.get_int("transB") else 1]
    return [with_last_size(result.with_dims(x.dims), width)]


def _same_rank(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    dims = inputs[0].dims
    return [inputs[0].with_dims(dims and (None,) * len(dims))]


def _same_type(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    return [inputs[0].with_dims(None)]


def _scaled(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    """The result has the shape of the first input, and the type of the second, its scale."""
    return [Known(inputs[1].dtype, inputs[0].dims)]


def halved(x: Known, axis: int) -> Dims | None:
    if x.dims is None:
        return None
    dims, size = list(x.dims), x.dims[axis]
    dims[axis] = size // 2 if isinstance(size, int) else None
    return tuple(dims)


def _swiglu(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    is_packed = len(node.inputs) < 2 or node.inputs[1] is None
    return [inputs[0].with_dims(halved(inputs[0], -1) if is_packed else inputs[0].dims)]


_MICROSOFT_RULES: dict[str, ShapeRule] = {
    "Attention": attention_result,
    "BiasAdd": like_input,
    "BiasGelu": like_input,
    "BiasSplitGelu": _same_rank,
    "CausalConvWithState": _causal_convolution,
    "DequantizeLinear": _scaled,
    "DynamicQuantizeMatMul": _product,
    "EmbedLayerNormalization": _embedding,
    "FastGelu": like_input,
    "FusedConv": _same_rank,
    "FusedGemm": _same_rank,
    "FusedMatMul": _product,
    "GatedAdd": like_input,
    "GatedRMSNorm": like_input,
    "GatherBlockQuantized": _quantized_gather,
    "Gelu": like_input,
    "GemmFastGelu": _same_type,
    "GroupNorm": like_input,
    "GroupQueryAttention": _group_query,
    "LinearAttention": linear_attention,
    "LinearAttentionGate": lambda node, inputs: 2 * like_input(node, inputs),
    "MRotaryEmbedding": like_input,
    "MatMulBnb4": _quantized_product,
    "MatMulIntegerToFloat": _product,
    "MatMulNBits": _quantized_product,
    "MoE": like_input,
    "MultiHeadAttention": _multi_head,
    "QMoE": like_input,
    "QuickGelu": like_input,
    "RotaryEmbedding": like_input,
    "ScaledSiLU": like_input,
    "SkipGroupNorm": lambda node, inputs: 2 * like_input(node, inputs),
    "SkipLayerNormalization": _skip_normalization,
    "SkipSimplifiedLayerNormalization": _skip_normalization,
    "SwiGLU": _swiglu,
    "TransposeMatMul": _product,
}
_RULES = {f"{ops.MICROSOFT}.{name}": rule for name, rule in _MICROSOFT_RULES.items()}
# ONNX Runtime has these in the standard domain, at every opset.
_RULES |= {"LayerNormalization": _scaled, "SimplifiedLayerNormalization": _scaled}
