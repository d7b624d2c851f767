"""The attention ops, and Softmaxes between two products, that the report lists if not fused."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from glufuse.families.attention.compound_ops import MIN_PACKED_WEIGHTS
from glufuse.families.attention.plan import KIND
from glufuse.families.projection import linear, mlp, stock_ops
from glufuse.fusion.op_info import StockOp, Use
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.refusals import Code, Refused

# A Softmax counts as attention if a search of this many nodes on each side finds a matrix product.
_MAX_VISITS = 64
_PRODUCTS = {f"{ops.DOMAIN}.{name}" for name in (*linear.POOL.names, *mlp.POOL.names)}
_PRODUCTS |= stock_ops.STOCK_OPS.keys()

# ONNX Runtime's attention ops, each with the indices of the inputs that are projection weights.
_MICROSOFT_OPS = {
    "DecoderAttention": (2, 3),
    "DecoderMaskedMultiHeadAttention": (),
    "DecoderMaskedSelfAttention": (1,),
    "DynamicSparseAttention": (),
    "GroupQueryAttention": (),
    "LongformerAttention": (1,),
    "MultiHeadAttention": (),
    "PackedAttention": (1,),
    "PackedMultiHeadAttention": (),
    "PagedAttention": (),
    "QAttention": (1,),
    "QOrderedAttention": (5, 6, 7),
    "QOrderedLongformerAttention": (2,),
    "SparseAttention": (),
    "SparsePagedAttention": (),
}


def _path_to_product(
    start: ir.Node, neighbours: Callable[[ir.Node], Iterable[ir.Node]]
) -> list[str]:
    """Returns the op types on the shortest path to a matrix product, or [] if there is none.

    The product itself comes last.
    """
    paths: dict[ir.Node, list[str]] = {start: []}
    pending = collections.deque([start])
    while pending and len(paths) <= _MAX_VISITS:
        node = pending.popleft()
        for other in neighbours(node):
            if other in paths or op_name(other) in ("Constant", "Shape", "Size"):
                continue
            paths[other] = [*paths[node], other.op_type]
            if op_name(other) in _PRODUCTS:
                return paths[other]
            pending.append(other)
    return []


def _chain(use: Use) -> list[str]:
    """Returns the op types from the product before a Softmax to the product after it.

    The list is empty if either product is missing.
    """
    before = _path_to_product(use.node, ir.Node.predecessors)
    after = _path_to_product(use.node, ir.Node.successors)
    return [*reversed(before), use.node.op_type, *after] if before and after else []


def _why_softmax(use: Use) -> Refused:
    return Refused(Code.VARIANT, f"no kernel takes this chain of {', '.join(_chain(use))}")


def _why_packed(use: Use) -> Refused:
    if use.size(1) < MIN_PACKED_WEIGHTS:
        return Refused(Code.NO_GAIN, "it is too small to get faster")
    reason = "no kernel takes it with a past, a rotary embedding, or this kind of mask or attribute"
    return Refused(Code.VARIANT, reason)


def _projections(indices: Sequence[int]) -> StockOp:
    return StockOp(KIND, lambda use: sum(map(use.size, indices)))


_SOFTMAX = StockOp(KIND, lambda use: 0 if _chain(use) else None, _why_softmax)
STOCK_OPS = {
    "Attention": _projections(()),
    f"{ops.MICROSOFT}.Attention": StockOp(KIND, lambda use: use.size(1), _why_packed),
    "Softmax": _SOFTMAX,
    f"{ops.MICROSOFT}.BiasSoftmax": _SOFTMAX,
    f"{ops.MICROSOFT}.QLinearSoftmax": _SOFTMAX,
    **{f"{ops.MICROSOFT}.{name}": _projections(at) for name, at in _MICROSOFT_OPS.items()},
}
