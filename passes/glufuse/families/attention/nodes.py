"""Describes the fused attention ops to generic code: their output shapes, work and caches."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from glufuse.families.attention import dot_product, group_query
from glufuse.families.attention.plan import KIND
from glufuse.fusion.op_info import OpInfo, unbounded_work
from glufuse.graph import ops
from glufuse.graph.shapes.known import Known
from glufuse.graph.shapes.other_ops import attention_result, sliding_cache_window, with_last_size
from glufuse.session_options import Effect


def _infer(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    rank = len(node.attributes.get_ints("output_axes") or ())
    shape = node.attributes.get_tensor("output_shape")
    sizes = [size or None for size in shape.numpy().tolist()] if shape else []
    if len(sizes) == rank and inputs[2].dims and len(inputs[2].dims) == rank:
        sizes[-1] = inputs[2].dims[-1]
    presents = [past.with_dims((None,) * rank) for past in inputs[6:]]
    return [Known(ops.FLOAT32, tuple(sizes) or None), *presents]


DOT_PRODUCT_INFO = OpInfo(KIND, _infer, other_work=unbounded_work)


def group_query_info(past_key: int, head_dim: Callable[[ir.Node], int | None]) -> OpInfo:
    """`past_key` is the index of that input."""

    def infer(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
        (result,), present = attention_result(node, inputs), inputs[past_key].with_dims((None,) * 4)
        width = node.attributes.get_int("num_heads", 0) * node.attributes.get_int("head_dim", 0)
        return [with_last_size(result, width or None), present, present]

    return OpInfo(
        KIND,
        infer,
        other_work=unbounded_work,
        ignores=lambda node, effect: effect is Effect.TRANSPOSED_VALUES,
        counts_tokens=True,
        head_dim=head_dim,
        cache_window=sliding_cache_window,
        cache_inputs=(past_key, past_key + 1),
    )


def op_infos() -> dict[str, OpInfo]:
    cached = group_query_info(1, lambda node: node.attributes.get_int("head_dim"))
    infos = dict.fromkeys(dot_product.POOL.names, DOT_PRODUCT_INFO)
    return infos | dict.fromkeys(group_query.POOL.names, cached)
