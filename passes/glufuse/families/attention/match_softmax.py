"""Matches attention that is written as separate nodes around a Softmax. It is a site if:

1. the Softmax is along the keys, and nothing but the product with the values reads it;
2. its scores are a product of two tensors, then scaled, capped and masked in that order, though a
   scale may also follow the bias;
3. the ranks of all these tensors, and head_dim, are proved.

The site then absorbs as many as it can of the Transposes, repeats and Concats around it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from glufuse.families.attention import views
from glufuse.families.attention.dot_product import Attention, Mask, MaskEncoding
from glufuse.families.attention.fallback import Guard
from glufuse.families.attention.heads import swapped_axes
from glufuse.families.attention.layout_ops import Core, absorb_layout_ops
from glufuse.families.attention.plan import KIND
from glufuse.graph.editing import op_name
from glufuse.graph.facts import CASTS, Facts, operands, optional
from glufuse.graph.refusals import Code, Refusal, Refused
from glufuse.graph.stock_nodes import require_float

ROOTS = ("Softmax",)
_MAX_STEPS = 10
# The supported sequences of masking ops between Q K^T and the Softmax, each with the roles of its
# masks.
_MASKINGS = {
    (): (),
    ("Add",): ("mask",),
    ("Where",): ("keep",),
    ("Add", "Add"): ("bias", "mask"),
    ("Add", "Where"): ("bias", "keep"),
    ("Where", "Add"): ("keep", "mask"),
    ("Add", "Where", "Add"): ("bias", "keep", "mask"),
}
_FIRST_OPSET_WITH_LAST_AXIS = 13

# A node between Q K^T and the Softmax, with the index of the input that carries the scores.
_Step = tuple[ir.Node, int]


class _Weighting(NamedTuple):
    """The way from the Softmax to its product with the values."""

    matmul: ir.Node
    guard: Guard = Guard.NONE
    # The condition of a Where that zeroes the weights of hidden keys.
    second_mask: tuple[ir.Value, MaskEncoding] | None = None
    is_transposed: bool = False  # whether the product is V^T P^T, with the channels first


def match(facts: Facts, root: ir.Node, skip: Collection[str]) -> Iterator[Attention | Refusal]:
    value_match = None if KIND in skip else _find_value_matmul(facts, root.outputs[0])
    if (
        value_match is None
        or (found := _find_score_matmul(facts, operands(root, 1)[0], _MAX_STEPS)) is None
    ):
        return
    (product, steps), value_matmul = found, value_match.matmul
    try:
        dtype = require_float(facts, value_matmul.outputs[0])
        _require_last_axis(facts, root)
        query, key = operands(product, 2)
        inputs = {"query": (query, product), "key": (key, product)}
        is_transposed = value_match.is_transposed
        inputs["value"] = operands(value_matmul, 2)[0 if is_transposed else 1], value_matmul
        core = Core(inputs, value_matmul.outputs[0], dtype, True, is_transposed)
        core = _with_steps(facts, dataclasses.replace(core, guard=value_match.guard), steps)
        if value_match.second_mask:
            _require_same_mask(facts, core, *value_match.second_mask)
        if is_transposed:
            _require_safe_transpose(facts, value_matmul.outputs[0])
        site = absorb_layout_ops(facts, core)
        scores = [node.outputs[0] for node in (product, *(node for node, _ in steps))]
        if not set(site.operands).isdisjoint(scores):
            raise Refused(Code.READ_ELSEWHERE, "its scores are also its mask or its values")
        for node in facts.work_of(site):
            if node.op_type == "Dropout":
                raise Refused(Code.VARIANT, "its probabilities pass through a Dropout")
            if node.op_type in ("Cast", "CastLike") and not views.keeps_values(facts, node, dtype):
                raise Refused(Code.TYPE, "it rounds its scores or probabilities to another type")
        yield site
    except Refused as refusal:
        yield refusal.at(KIND, value_matmul.outputs[0], [root])


def _readers(
    facts: Facts, value: ir.Value, max_steps: int = _MAX_STEPS
) -> Iterator[tuple[ir.Node, ir.Value]]:
    """Yields each reader of a value with the input it reads, looking through Casts and Dropouts."""
    for reader in facts.data_readers(value):
        if max_steps and op_name(reader) in (*CASTS, "Dropout") and reader.inputs[0] is value:
            yield from _readers(facts, reader.outputs[0], max_steps - 1)
        else:
            yield reader, value


def _find_value_matmul(facts: Facts, weights: ir.Value) -> _Weighting | None:
    """Returns the MatMul of the softmax with V, past at most one Where that zeroes weights."""
    if found := _read_weighting(facts, weights):
        return found
    for reader, read in _readers(facts, weights):
        if op_name(reader) != "Where" or not (found := _read_weighting(facts, reader.outputs[0])):
            continue
        condition, if_true, if_false = (optional(reader, index) for index in range(3))
        zero = if_true if if_false is read else if_false
        if condition is None or read not in (if_true, if_false) or _number(facts, zero, read) != 0:
            continue
        test = facts.through_casts(condition).producer()
        tested = optional(test, 0) if test and op_name(test) == "IsNaN" else None
        if tested and facts.through_casts(tested) is facts.through_casts(read) and zero is if_true:
            return found._replace(guard=Guard.NAN_ROWS)
        encoding = MaskEncoding.INVERTED if zero is if_true else MaskEncoding.AS_IT_IS
        return found._replace(guard=Guard.HIDDEN_KEYS, second_mask=(condition, encoding))
    return None


def _read_weighting(facts: Facts, weights: ir.Value) -> _Weighting | None:
    for reader, read in _readers(facts, weights):
        first, second = optional(reader, 0), optional(reader, 1)
        if op_name(reader) == "MatMul" and first is read and second and second is not read:
            return None if facts.is_constant(second) else _Weighting(reader)
        order = (
            tuple(reader.attributes.get_ints("perm", ())) if reader.op_type == "Transpose" else ()
        )
        if not order or order != swapped_axes(len(order)):
            continue
        for product, swapped in _readers(facts, reader.outputs[0]):
            values = optional(product, 0) if op_name(product) == "MatMul" else None
            if values and values is not swapped and not facts.is_constant(values):
                return _Weighting(product, is_transposed=True)
    return None


def _require_same_mask(facts: Facts, core: Core, second: ir.Value, encoding: MaskEncoding) -> None:
    keep = core.masks.get("keep")
    if not keep or keep.value is not facts.through_casts(second) or keep.encoding is not encoding:
        reason = "the mask after its Softmax is not the boolean mask before it"
        raise Refused(Code.NEAR_MISS, reason)


def _require_safe_transpose(facts: Facts, result: ir.Value) -> None:
    """ONNX Runtime would move the fallback's last Transpose down, wrongly for some ops."""
    if all(op_name(reader) in ("Flatten", "Reshape") for reader in facts.data_readers(result)):
        return
    for node in facts.nodes[facts.position(result) :]:
        has_axes = "axes" in node.attributes or (node.op_type == "Pad" and optional(node, 3))
        if node.op_type == "CenterCropPad" or (node.op_type in ("Pad", "Resize") and has_axes):
            reason = f"ONNX Runtime might move its result's Transpose through a {node.op_type}"
            raise Refused(Code.RUNTIME, reason)


def _number(facts: Facts, value: ir.Value | None, beside: ir.Value) -> float | None:
    """Returns a scalar constant's value, unless it has more axes than `beside`."""
    if value is None or len(facts.shape(value) or ()) > len(facts.symbols.shape(beside) or ()):
        return None
    return facts.scalar(value)


def _find_score_matmul(
    facts: Facts, scores: ir.Value, max_steps: int
) -> tuple[ir.Node, list[_Step]] | None:
    """Returns the MatMul of Q and K, and the steps from there to `scores`.

    The steps may include some that no kernel supports, which `_with_steps` then refuses.
    """
    node = scores.producer()
    if node is None or max_steps == 0:
        return None
    name = op_name(node)
    if name == "MatMul":
        key = optional(node, 1)
        return (node, []) if key and not facts.is_constant(key) else None
    if name not in (*CASTS, *views.SCALES, "Add", "Max", "Reshape", "Sub", "Tanh", "Where"):
        return None
    indices = {"Add": (0, 1), "Mul": (0, 1), "Where": (1, 2)}.get(name, (0,))
    sources = {index: source for index in indices if (source := optional(node, index))}
    # An input with many readers is tried last. It may be a mask that all layers share, and a mask
    # too can come from a MatMul.
    for index in sorted(sources, key=lambda index: len(facts.readers(sources[index])) > 2):
        if found := _find_score_matmul(facts, sources[index], max_steps - 1):
            return found[0], [*found[1], (node, index)]
    return None


def _require_last_axis(facts: Facts, softmax: ir.Node) -> None:
    default = -1 if facts.opsets[""] >= _FIRST_OPSET_WITH_LAST_AXIS else 1
    rank = len(facts.symbols.shape(softmax.outputs[0]) or ())
    if softmax.attributes.get_int("axis", default) not in (-1, rank - 1):
        raise Refused(Code.NEAR_MISS, "its Softmax is not known to be along the keys alone")


def _with_steps(facts: Facts, core: Core, steps: Sequence[_Step]) -> Core:
    pending = [step for step in steps if op_name(step[0]) not in CASTS]
    scale, softcap = _take_factor(facts, pending), 0.0
    if pending and pending[0][0].op_type == "Tanh":
        del pending[0]
        softcap = _take_factor(facts, pending)
        scale *= softcap
        if softcap < 0:
            raise Refused(Code.NEAR_MISS, "its scores are capped by a negative number")
    bias_scale = 1.0
    if not softcap and len(pending) > 1 and pending[0][0].op_type == "Add":
        after = pending[1:]
        bias_scale = _take_factor(facts, after)
        pending[1:] = after
    if bias_scale < 0:
        raise Refused(Code.NEAR_MISS, "its bias is scaled by a negative number")
    kinds = tuple(node.op_type for node, _ in pending)
    roles = ("bias",) if bias_scale != 1 and kinds == ("Add",) else _MASKINGS.get(kinds)
    if roles is None:
        raise Refused(Code.NEAR_MISS, f"no kernel masks scores by {', '.join(kinds)}")
    masks, fill = {}, 0.0
    for role, (node, index) in zip(roles, pending, strict=True):
        value, encoding = optional(node, 0 if role == "keep" else 1 - index), MaskEncoding.AS_IT_IS
        if role == "keep":
            number = _number(facts, optional(node, 3 - index), operands(node, 3)[index])
            if number is None or number != number:
                raise Refused(Code.NOT_CONSTANT, "its hidden scores are no constant number")
            fill, encoding = number, MaskEncoding.INVERTED if index == 2 else encoding
        masks[role] = _mask(facts, value, node.inputs[index], encoding)
    return dataclasses.replace(
        core,
        scale=scale * bias_scale,
        softcap=softcap,
        masks=masks,
        fill=fill,
        bias_scale=bias_scale,
    )


def _take_factor(facts: Facts, pending: list[_Step]) -> float:
    factor = 1.0
    while pending and op_name(pending[0][0]) in views.SCALES:
        if (scaled := views.scaled_input(facts, pending.pop(0)[0])) is None:
            raise Refused(Code.NOT_CONSTANT, "its scale is no constant number")
        factor *= scaled[1]
    return factor


def _mask(
    facts: Facts, value: ir.Value | None, scores: ir.Value | None, encoding: MaskEncoding
) -> Mask:
    if value is None or scores is None:
        raise Refused(Code.MALFORMED, "its mask is missing")
    value = facts.through_casts(value)
    # Skip an Expand to the shape of the scores. The kernel broadcasts the mask itself, and after
    # fusion there are no scores to take a Shape of.
    if op_name(expand := value.producer()) == "Expand" and expand:
        source, target = operands(expand, 2)
        shape = target.producer()
        if (
            shape
            and op_name(shape) == "Shape"
            and not shape.attributes
            and shape.inputs[0] is scores
        ):
            value = facts.through_casts(source)
    sizes = facts.symbols.shape(value)
    if sizes is None:
        raise Refused(Code.SHAPE, "the rank of its mask is unknown")
    return Mask(value, tuple(size.number for size in sizes), encoding)
