"""The convolution ops that the report lists if not fused, with multiply-adds per output pixel."""

from __future__ import annotations

from glufuse.families.convolution.plan import KIND
from glufuse.fusion.op_info import StockOp, Use
from glufuse.graph import ops
from glufuse.graph.refusals import Code, Refused


def _why_plain(use: Use) -> Refused:
    return Refused(Code.NO_KERNEL, "it is not known to have one or two dimensions")


def _filters_at(index: int) -> StockOp:
    return StockOp(KIND, lambda use: use.size(index))


# In a transposed convolution each input pixel is multiplied by all the weights, and the strides
# multiply the number of pixels.
_TRANSPOSED = StockOp(
    KIND,
    lambda use: use.size(1) / use.stride_area,
    rows=lambda use: max(use.input_rows, default=1.0) * use.stride_area,
)
_INTERNAL = "com.ms.internal.nhwc"
_MICROSOFT_OPS = {
    "CausalConvWithState": _filters_at(1),
    "ConvTransposeWithDynamicPads": _TRANSPOSED,
    "FusedConv": _filters_at(1),
    "NhwcConv": _filters_at(1),
    "NhwcFusedConv": _filters_at(1),
    "QLinearConv": _filters_at(3),
    "VarlenCausalConvWithState": _filters_at(1),
    "WordConvEmbedding": _filters_at(1),
}
STOCK_OPS = {
    "CausalConvWithState": _filters_at(1),
    "Conv": StockOp(KIND, lambda use: use.size(1), _why_plain),
    "ConvInteger": _filters_at(1),
    "ConvTranspose": _TRANSPOSED,
    "DeformConv": _filters_at(1),
    "QLinearConv": _filters_at(3),
    f"{_INTERNAL}.Conv": _filters_at(1),
    f"{_INTERNAL}.ConvTranspose": _TRANSPOSED,
    f"{_INTERNAL}.QLinearConv": _filters_at(3),
    f"{ops.BLOCKED_LAYOUT}.Conv": _filters_at(1),
    **{f"{ops.MICROSOFT}.{name}": op for name, op in _MICROSOFT_OPS.items()},
}
