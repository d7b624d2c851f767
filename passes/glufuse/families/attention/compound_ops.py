"""Decomposes the ops that hide attention's products, so that the matcher of a Softmax finds them.

com.microsoft Attention also holds the projections of its queries, keys and values. An Einsum or a
FusedMatMul next to a Softmax is a MatMul between Transposes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from glufuse.families.attention.heads import swapped_axes
from glufuse.families.attention.match_ops import MAX_CAUSAL_FILL
from glufuse.fusion.family import Decomposition
from glufuse.fusion.options import Options
from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.editing import op_name
from glufuse.graph.facts import CASTS, Facts, has_output, optional

_ATTRIBUTES = {"num_heads", "scale", "mask_filter_value", "qkv_hidden_sizes", "unidirectional"}
_OFF_BY_DEFAULT = {"do_rotary", "past_present_share_buffer", "rotary_embedding_dim"}
# With fewer weights, one node of ONNX Runtime takes less time than starting several of ours.
MIN_PACKED_WEIGHTS = 1 << 15
_SWAP_HEADS = (0, 2, 1, 3)
# These may stand between a Softmax and either of its products.
_STEPS = {*CASTS, "Add", "Div", "Mul", "Tanh", "Transpose", "Where"}
_MAX_STEPS = 8
# An ellipsis is spelled out in these, which no equation may use.
_SPARE_LETTERS = "0123456789"


def _packed_attention(
    facts: Facts, options: Options, op: Body, node: ir.Node
) -> dict[int, ir.Value] | None:
    x, weights, bias, mask, past, added = (optional(node, index) for index in range(6))
    attributes, heads = node.attributes, node.attributes.get_int("num_heads", 0)
    if not x or not weights or past or any(node.inputs[6:]) or has_output(node, 1):
        return None
    if any(
        name not in _OFF_BY_DEFAULT or attributes[name].value
        for name in attributes.keys() - _ATTRIBUTES
    ):
        return None
    dtype, widths = facts.dtype(weights), _widths(facts, node, weights)
    if dtype not in (ops.FLOAT32, ops.FLOAT16) or not widths or heads <= 0:
        return None
    is_small = math.prod(size or 1 for size in facts.shape(weights) or ()) < MIN_PACKED_WEIGHTS
    if is_small and not (options.everywhere or options.unpad):
        return None
    mask_rank = len(facts.shape(mask) or ()) if mask else None
    fill, is_causal = (
        attributes.get_float("mask_filter_value", -10000),
        attributes.get_int("unidirectional") == 1,
    )
    if any(width % heads for width in widths) or mask_rank not in (None, 1, 2, 3):
        return None
    if mask and is_causal and not abs(fill) <= MAX_CAUSAL_FILL:
        return None

    def wide(value: ir.Value) -> ir.Value:
        return value if dtype == ops.FLOAT32 else op.widen(value)

    packed = op.MatMul(wide(x), wide(weights))
    parts = op.split(op.Add(packed, wide(bias)) if bias else packed, widths)
    query, key, value = (
        op.Transpose(op.Reshape(part, op.integers([0, 0, heads, width // heads])), perm=order)
        for part, width, order in zip(
            parts, widths, (_SWAP_HEADS, (0, 2, 3, 1), _SWAP_HEADS), strict=True
        )
    )
    scale = attributes.get_float("scale", 0) or 1 / math.sqrt(widths[0] // heads)
    scores = op.Mul(op.MatMul(query, key), op.number(scale))
    if added:
        scores = op.Add(scores, wide(added))
    if mask or is_causal:
        scores = op.Add(scores, _mask(op, x, mask, mask_rank, fill, is_causal))
    result = op.Transpose(op.MatMul(op.Softmax(scores, axis=3), value), perm=_SWAP_HEADS)
    result = op.Reshape(result, op.integers([0, 0, widths[2]]))
    return {0: result if dtype == ops.FLOAT32 else op.Cast(result, to=int(dtype))}


def _widths(facts: Facts, node: ir.Node, weights: ir.Value) -> Sequence[int] | None:
    """Returns the widths of the queries, the keys and the values, if they fit the weights."""
    sizes = facts.shape(weights) or ()
    if len(sizes) != 2 or not sizes[1]:
        return None
    widths = node.attributes.get_ints("qkv_hidden_sizes") or [sizes[1] // 3] * 3
    fits = len(widths) == 3 and min(widths) > 0 and sum(widths) == sizes[1]
    return widths if fits and widths[0] == widths[1] else None


def _mask(
    op: Body, x: ir.Value, mask: ir.Value | None, rank: int | None, fill: float, is_causal: bool
) -> ir.Value:
    """Records what ONNX Runtime adds to the scores, with their four axes."""
    positions = None
    if rank == 1 or is_causal:
        length = op.Gather(op.Shape(x), op.integers(1))
        positions = op.Range(op.integers(0), length, op.integers(1))
    if mask is None:
        added = op.number(0)
    else:
        numbers = op.Cast(mask, to=int(ir.DataType.INT64))
        if positions is not None and rank == 1:
            is_visible = _within_bounds(op, x, mask, numbers, positions)
        else:
            is_visible = op.Greater(numbers, op.integers(0))
        if rank == 2:  # ONNX Runtime ignores a mask of one column
            is_visible = op.Or(is_visible, op.Equal(op.entry(op.Shape(mask), 1), op.integers(1)))
        added = op.Where(is_visible, op.number(0), op.number(fill))
        added = op.along("Unsqueeze", added, [1] if rank == 3 else [1, 2])
    if positions is None or not is_causal:
        return added
    is_later = op.Greater(positions, op.along("Unsqueeze", positions, [1]))
    return op.Where(is_later, op.number(-ops.FLOAT32_MAX), added)


def _within_bounds(
    op: Body, x: ir.Value, mask: ir.Value, bounds: ir.Value, positions: ir.Value
) -> ir.Value:
    """A mask of one axis has each sequence's end, and if it is twice as long, each one's start."""
    if op_name(mask.producer()) == f"{ops.MICROSOFT}.EmbedLayerNormalization":
        return op.Less(positions, op.along("Unsqueeze", bounds, [1]))
    batch = op.entry(op.Shape(x), 0)
    twice = op.Add(batch, batch)
    ends = op.Slice(bounds, op.integers([0]), batch)
    given = op.Slice(op.Concat(bounds, bounds, axis=0), batch, twice)
    starts = op.Where(op.Equal(op.Shape(bounds), twice), given, op.integers(0))
    before_end, before_start = (
        op.Less(positions, op.along("Unsqueeze", each, [1])) for each in (ends, starts)
    )
    return op.And(before_end, op.Not(before_start))


def _reaches_softmax(
    start: Iterable[ir.Node | None], neighbours: Callable[[ir.Node], Iterable[ir.Node]]
) -> bool:
    nodes = list(filter(None, start))
    for _ in range(_MAX_STEPS):
        if any(op_name(node) == "Softmax" for node in nodes):
            return True
        steps = (node for node in nodes if op_name(node) in _STEPS)
        nodes = list({other for node in steps for other in neighbours(node)})
    return False


def _factors(facts: Facts, node: ir.Node) -> tuple[int | None, list[int]] | None:
    """For a product next to a Softmax, returns which input holds the probabilities, and the ranks.

    The index is None if the product gives the scores.
    """
    inputs = list(filter(None, node.inputs))
    ranks = [len(facts.symbols.shape(value) or ()) for value in inputs]
    if len(node.inputs) != 2 or len(inputs) != 2 or min(ranks) < 2:
        return None
    if any(map(facts.is_constant, inputs)):
        return None
    for index, value in enumerate(inputs):
        if _reaches_softmax([value.producer()], ir.Node.predecessors):
            return index, ranks
    return (None, ranks) if _reaches_softmax(node.successors(), ir.Node.successors) else None


def _einsum(facts: Facts, options: Options, op: Body, node: ir.Node) -> dict[int, ir.Value] | None:
    found = _factors(facts, node)
    terms = found and _terms(node.attributes.get_string("equation", ""), found[1])
    if not found or not terms:
        return None
    probabilities, result = found[0], terms[2]
    # The scores and the probabilities keep their order of axes.
    leader = result if probabilities is None else terms[probabilities]
    first = probabilities if probabilities is not None else int(result[-2] not in terms[0])
    left, right = terms[first], terms[1 - first]
    batch = [letter for letter in leader if all(letter in term for term in terms)]
    rows, inner, columns = (
        [letter for letter in having if letter in also and letter not in batch]
        for having, also in ((left, result), (left, right), (right, result))
    )
    if not len(rows) == len(inner) == len(columns) == 1:
        return None
    if any(len(term) != len(batch) + 2 for term in terms):
        return None

    def ordered(value: ir.Value | None, given: Sequence[str], wanted: Sequence[str]) -> ir.Value:
        assert value is not None
        order = [given.index(letter) for letter in wanted]
        return value if order == sorted(order) else op.Transpose(value, perm=order)

    product = op.MatMul(
        ordered(node.inputs[first], left, batch + rows + inner),
        ordered(node.inputs[1 - first], right, batch + inner + columns),
    )
    return {0: ordered(product, batch + rows + columns, result)}


def _terms(equation: str, ranks: Sequence[int]) -> list[str] | None:
    """Returns the letters of both inputs and of the result, unless one term repeats a letter."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms = [*inputs.split(","), result]
    if not arrow or len(terms) != 3:
        return None
    spelled = _SPARE_LETTERS[: max(ranks[0] - len(terms[0].replace("...", "")), 0)]
    terms = [term.replace("...", spelled) for term in terms]
    fits = [len(term) for term in terms[:2]] == list(ranks) and len(terms[2]) >= 2
    return terms if fits and all(len(set(term)) == len(term) for term in terms) else None


def _fused_matmul(
    facts: Facts, options: Options, op: Body, node: ir.Node
) -> dict[int, ir.Value] | None:
    found, attributes = _factors(facts, node), node.attributes
    if not found or attributes.get_int("transBatchA") or attributes.get_int("transBatchB"):
        return None
    alpha = attributes.get_float("alpha", 1)
    if alpha != 1 and facts.dtype(node.outputs[0]) != ops.FLOAT32:
        return None
    factors = []
    for value, rank, flag in zip(node.inputs, found[1], ("transA", "transB"), strict=True):
        is_swapped = attributes.get_int(flag)
        factors.append(op.Transpose(value, perm=swapped_axes(rank)) if is_swapped else value)
    product = op.MatMul(*factors)
    return {0: product if alpha == 1 else op.Mul(product, op.number(alpha))}


COMPOUND_OPS: dict[str, Decomposition] = {
    "Einsum": _einsum,
    f"{ops.MICROSOFT}.Attention": _packed_attention,
    f"{ops.MICROSOFT}.FusedMatMul": _fused_matmul,
}
