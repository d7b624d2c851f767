"""Describes the fused ops of this family to generic code: their shapes and work."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from glufuse.families.activation.site import ignores_gelu_approximation
from glufuse.families.convolution import causal, conv, group_norm, pooling
from glufuse.families.convolution.layouts import RANKS, REORDER_OP, moved_channels
from glufuse.families.convolution.plan import KIND
from glufuse.fusion.op_info import OpInfo, Use, pooled_rows, stated_type, unbounded_work
from glufuse.graph import ops
from glufuse.graph.shapes.known import Known
from glufuse.graph.shapes.other_ops import like_input

BIAS, RESIDUAL, FIRST_IMAGE = 2, 4, 5  # their indices among a fused convolution's inputs


def _infer_convolution(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    shape = _filter_shape(node)
    channels = shape[0] // (2 if node.attributes.get_int("is_glu") else 1) if shape else None
    return [Known(stated_type(node), (*[None] * (len(shape) - 1), channels) if shape else None)]


def _filter_shape(node: ir.Node) -> list[int]:
    tensor = node.attributes.get_tensor("filter_shape")
    return [] if tensor is None else [int(size) for size in tensor.numpy().ravel()]


def is_in_region(node: ir.Node) -> bool:
    return node.domain == ops.DOMAIN and node.op_type in _IN_REGIONS


def fused_ranks(model: ir.Model) -> list[int]:
    """Returns the ranks of the images that the nodes of the model's regions work on."""
    ranks = set()
    for node in model.graph.all_nodes():
        if is_in_region(node):
            ranks.add(len(node.outputs[0].shape or ()))
    return [rank for rank in RANKS if rank in ranks]


def _infer_pool(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    return [Known(stated_type(node), (None, None, None, (inputs[0].dims or (None,))[-1]))]


def _infer_reorder(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    perm = moved_channels(node)
    if perm is None:
        return [Known(stated_type(node), None)]
    dims = inputs[0].dims
    if dims is None or len(dims) != len(perm):
        dims = (None,) * len(perm)
    return [Known(stated_type(node), tuple(dims[axis] for axis in perm))]


def upsampled_rows(use: Use, upsampling: int) -> float:
    """Returns the number of pixels in a convolution's result, from that of its first image."""
    rows = use.input_rows[FIRST_IMAGE] if len(use.input_rows) > FIRST_IMAGE else 0
    return (rows or max(use.input_rows, default=1.0)) * upsampling**2 / use.stride_area


CONVOLUTION_INFO = OpInfo(
    KIND,
    _infer_convolution,
    lambda use: math.prod(_filter_shape(use.node)),
    rows=lambda use: upsampled_rows(use, use.attribute("upsampling_0", 1)),
    ignores=ignores_gelu_approximation,
)
_NORM_INFO = OpInfo(KIND, like_input, other_work=unbounded_work, ignores=ignores_gelu_approximation)
_IN_REGIONS = {
    **dict.fromkeys(group_norm.POOL.names, _NORM_INFO),
    **dict.fromkeys(conv.POOL.names, CONVOLUTION_INFO),
    **dict.fromkeys(pooling.OP_TYPES.values(), OpInfo(KIND, _infer_pool)),
    pooling.OP_TYPES[pooling.GLOBAL]: OpInfo(KIND, _infer_pool, rows=pooled_rows),
}
OP_INFOS = {
    **_IN_REGIONS,
    **dict.fromkeys(causal.POOL.names, causal.INFO),
    REORDER_OP: OpInfo(KIND, _infer_reorder, is_leftover=True),
}
