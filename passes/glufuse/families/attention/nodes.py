"""Describes the fused attention ops to generic code: their output shapes, work and caches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import onnx_ir as ir

from glufuse.families.attention import dot_product, group_query
from glufuse.families.attention.plan import KIND
from glufuse.fusion.op_info import OpInfo, unbounded_work
from glufuse.graph import ops
from glufuse.graph.shapes.known import Known
from glufuse.graph.shapes.other_ops import attention_result, declared_head_dim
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


def _group_query_info(*, is_packed: bool) -> OpInfo:
    past_key = 1 if is_packed else 3

    def infer(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
        present = inputs[past_key].with_dims((None,) * 4)
        return [*attention_result(node, inputs), present, present]

    return OpInfo(
        KIND,
        infer,
        other_work=unbounded_work,
        ignores=lambda node, effect: effect is Effect.TRANSPOSED_VALUES,
        counts_tokens=True,
        head_dim=functools.partial(declared_head_dim, is_packed=is_packed),
        cache_inputs=(past_key, past_key + 1),
    )


def op_infos() -> dict[str, OpInfo]:
    infos = dict.fromkeys(dot_product.POOL.names, DOT_PRODUCT_INFO)
    for is_packed, is_rotary, is_half in itertools.product((False, True), repeat=3):
        name = group_query.op_type(is_packed=is_packed, is_rotary=is_rotary, is_half=is_half)
        infos[name] = _group_query_info(is_packed=is_packed)
    return infos
