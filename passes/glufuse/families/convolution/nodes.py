"""Describes the fused convolution and pooling ops to generic code: their shapes and work."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from glufuse.families.activation.site import ignores_gelu_approximation
from glufuse.families.convolution import causal, conv, pooling
from glufuse.families.convolution.plan import KIND
from glufuse.fusion.op_info import OpInfo, Use, pooled_rows, stated_type
from glufuse.graph.shapes.known import Known

_FIRST_IMAGE = 5  # the index of the first image among a fused convolution's inputs


def _infer_convolution(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    return [Known(stated_type(node), (None, None, None, (inputs[0].dims or (None,))[0]))]


def _infer_pool(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    return [Known(stated_type(node), (None, None, None, (inputs[0].dims or (None,))[-1]))]


def upsampled_rows(use: Use, upsampling: int) -> float:
    """Returns the number of pixels in a convolution's result, from that of its first image."""
    rows = use.input_rows[_FIRST_IMAGE] if len(use.input_rows) > _FIRST_IMAGE else 0
    return (rows or max(use.input_rows, default=1.0)) * upsampling**2 / use.stride_area


CONVOLUTION_INFO = OpInfo(
    KIND,
    _infer_convolution,
    lambda use: use.size(0),
    rows=lambda use: upsampled_rows(use, use.attribute("upsampling_0", 1)),
    ignores=ignores_gelu_approximation,
)
OP_INFOS = {
    **dict.fromkeys(causal.POOL.names, causal.INFO),
    **dict.fromkeys(conv.POOL.names, CONVOLUTION_INFO),
    **dict.fromkeys(pooling.OP_TYPES.values(), OpInfo(KIND, _infer_pool)),
    pooling.OP_TYPES[pooling.GLOBAL]: OpInfo(KIND, _infer_pool, rows=pooled_rows),
}
