"""Attention that is spelled out around a Softmax. It is a site if:

1. the Softmax is along the keys, and nothing but the product with the values reads it;
2. its scores are a product of two tensors, then scaled, capped and masked in that order;
3. the ranks of all these, and the depths of the heads, are proved.

It then takes in as much as it can of the Transposes, repeats and Concats around it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from glufuse.families.attention import views
from glufuse.families.attention.dot_product import Attention, Mask, MaskEncoding
from glufuse.families.attention.fallback import Guard
from glufuse.families.attention.layout_ops import Core, absorb_layout_ops, require_type
from glufuse.families.attention.plan import KIND
from glufuse.graph.editing import op_name
from glufuse.graph.facts import CASTS, Facts, operands, optional
from glufuse.graph.refusals import Code, Refusal, Refused

ROOTS = ("Softmax",)
_MAX_STEPS = 10
# From the product to the Softmax, and the role of each step's other operand.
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

# A node between the product and the Softmax, and which of its inputs the scores are.
_Step = tuple[ir.Node, int]


def match(facts: Facts, root: ir.Node, skip: Collection[str]) -> Iterator[Attention | Refusal]:
    weighing = None if KIND in skip else _weighing(facts, root.outputs[0])
    if weighing is None or (found := _scoring(facts, operands(root, 1)[0], _MAX_STEPS)) is None:
        return
    (product, steps), (weighed, guard) = found, weighing
    try:
        dtype = require_type(facts, weighed.outputs[0])
        _require_last_axis(facts, root)
        query, key = operands(product, 2)
        inputs = {"query": (query, product), "key": (key, product)}
        inputs["value"] = operands(weighed, 2)[1], weighed
        core = Core(inputs, weighed.outputs[0], dtype, is_key_transposed=True, guard=guard)
        site = absorb_layout_ops(facts, _with_steps(facts, core, steps))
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
        yield refusal.at(KIND, weighed.outputs[0], [root])


def _readers(
    facts: Facts, value: ir.Value, reach: int = _MAX_STEPS
) -> Iterator[tuple[ir.Node, ir.Value]]:
    """Also those behind Casts and Dropouts, each with what it reads."""
    for reader in facts.data_readers(value):
        if reach and op_name(reader) in (*CASTS, "Dropout") and reader.inputs[0] is value:
            yield from _readers(facts, reader.outputs[0], reach - 1)
        else:
            yield reader, value


def _weighing(
    facts: Facts, weights: ir.Value, guard: Guard = Guard.NONE
) -> tuple[ir.Node, Guard] | None:
    """The product of probabilities and values."""
    for reader, read in _readers(facts, weights):
        first, second, third = (optional(reader, index) for index in range(3))
        if op_name(reader) == "MatMul" and first is read and second and second is not read:
            return None if facts.is_constant(second) else (reader, guard)
        test = facts.through_casts(first).producer() if first else None
        if op_name(reader) != "Where" or op_name(test) != "IsNaN" or guard is not Guard.NONE:
            continue
        tested = test and optional(test, 0)
        is_same = tested and facts.through_casts(tested) is facts.through_casts(read)
        if is_same and third is read and _number(facts, second, read) == 0:
            return _weighing(facts, reader.outputs[0], Guard.NAN_ROWS)
    return None


def _number(facts: Facts, value: ir.Value | None, beside: ir.Value) -> float | None:
    """A constant that does not lift the other's rank."""
    if value is None or len(facts.shape(value) or ()) > len(facts.symbols.shape(beside) or ()):
        return None
    return facts.scalar(value)


def _scoring(facts: Facts, scores: ir.Value, reach: int) -> tuple[ir.Node, list[_Step]] | None:
    """The product of queries and keys, and the steps from there. Those may be of any kind."""
    node = scores.producer()
    if node is None or reach == 0:
        return None
    name = op_name(node)
    if name == "MatMul":
        key = optional(node, 1)
        return (node, []) if key and not facts.is_constant(key) else None
    is_step = name in (*CASTS, *views.SCALES, "Add", "Max", "Reshape", "Sub", "Tanh", "Where")
    indices = (1, 2) if name == "Where" else (0, 1) if name in ("Add", "Mul") else (0,)
    sources = {index: source for index in indices if is_step and (source := optional(node, index))}
    # A mask that all layers share comes last, since it too may be a product.
    for index in sorted(sources, key=lambda index: len(facts.readers(sources[index])) > 2):
        if found := _scoring(facts, sources[index], reach - 1):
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
    kinds = tuple(node.op_type for node, _ in pending)
    if kinds not in _MASKINGS:
        raise Refused(Code.NEAR_MISS, f"no kernel masks scores by {', '.join(kinds)}")
    masks, fill = {}, 0.0
    for role, (node, index) in zip(_MASKINGS[kinds], pending, strict=True):
        value, encoding = optional(node, 0 if role == "keep" else 1 - index), MaskEncoding.AS_IT_IS
        if role == "keep":
            number = _number(facts, optional(node, 3 - index), operands(node, 3)[index])
            if number is None or number != number:
                raise Refused(Code.NOT_CONSTANT, "its hidden scores are no constant number")
            fill, encoding = number, MaskEncoding.INVERTED if index == 2 else encoding
        masks[role] = _mask(facts, value, node.inputs[index], encoding)
    return dataclasses.replace(core, scale=scale, softcap=softcap, masks=masks, fill=fill)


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
    # The kernel broadcasts by itself, and the scores no longer exist to be measured.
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
