"""Describes the fused attention ops to generic code: their output shapes, work and caches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from glufuse.families.attention import dot_product, group_query
from glufuse.families.attention.heads import BATCH, POSITION
from glufuse.families.attention.plan import KIND
from glufuse.fusion.op_info import AttentionLayout, MaskInput, OpInfo, unbounded_work
from glufuse.graph import ops
from glufuse.graph.shapes.known import Known
from glufuse.graph.shapes.other_ops import attention_result, sliding_cache_window, with_last_size
from glufuse.session_options import Effect


def _infer(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    output, value_axes = (node.attributes.get_ints(f"{x}_axes") or () for x in ("output", "value"))
    rank = len(output)
    shape = node.attributes.get_tensor("output_shape")
    sizes = [size or None for size in shape.numpy().tolist()] if shape else []
    if len(sizes) == rank and inputs[2].dims and len(inputs[2].dims) == rank:
        sizes[output.index(rank - 1)] = inputs[2].dims[value_axes[-1]]
    presents = [past.with_dims((None,) * rank) for past in inputs[6:][: len(node.outputs) - 1]]
    return [Known(ops.FLOAT32, tuple(sizes) or None), *presents]


def _attends(node: ir.Node) -> AttentionLayout | None:
    attributes = node.attributes
    orders = [attributes.get_ints(f"{role}_axes") or () for role in dot_product.HEAD_ROLES]
    output = attributes.get_ints("output_axes") or ()
    if (
        attributes.get_int("has_cache")
        or any(len(x) != 4 for x in (*orders, output))
        or output[-1] != 3
    ):
        return None

    def number(name: str) -> float:
        tensor = attributes.get_tensor(name)
        return 1.0 if tensor is None else float(tensor.numpy().item())

    masks = {
        "bias": MaskInput(3, factor=number("bias_scale")),
        "keep": MaskInput(4, fill=number("fill")),
        "mask": MaskInput(5),
    }
    return AttentionLayout(
        [(order[BATCH], order[POSITION]) for order in orders],
        (output.index(0), output.index(2)),
        [mask for role, mask in masks.items() if attributes.get_int(f"has_{role}")],
    )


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
    plain = replace(DOT_PRODUCT_INFO, takes_kept=True, attends=_attends)
    infos = dict.fromkeys(dot_product.POOL.names, plain)
    return infos | dict.fromkeys(group_query.POOL.names, cached)
