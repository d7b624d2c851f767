"""Finds the input that marks the real tokens, and the first tensor that has a row for each."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator

import onnx_ir as ir

from glufuse.fusion.family import Families
from glufuse.fusion.op_info import AttentionLayout
from glufuse.graph import row_ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, optional
from glufuse.graph.refusals import Code, Refused

# By convention, these are 0 for padding.
MASK_NAMES = ("attention_mask", "input_mask")
SHAPE_READERS = ("Shape", "Size")
_RESIZING = ("AveragePool", "Concat", "Conv", "MaxPool", "Pad", "Resize")


def attentions(model: ir.Model, families: Families) -> Iterator[tuple[ir.Node, AttentionLayout]]:
    """Yields the fused attention nodes of the main graph that have a mask and no cache."""
    for node in model.graph:
        info = families.info(node)
        if (layout := info.attends(node) if info else None) and layout.masks:
            yield node, layout


def computed_from(facts: Facts, source: ir.Value) -> set[ir.Value]:
    """Returns the values that depend on the elements of `source`, and not just on its shape."""
    found = {source}
    for node in facts.main_graph:
        inputs = node.inputs[:1] if op_name(node) == "CastLike" else node.inputs
        if op_name(node) not in SHAPE_READERS and not found.isdisjoint(inputs):
            found.update(node.outputs)
    return found


def find_mask(facts: Facts, families: Families) -> tuple[ir.Value, ir.Node]:
    """Returns the model's mask of [batch, tokens], and the first attention that it masks."""
    inputs = [value for value in facts.main_graph.inputs if len(facts.shape(value) or ()) == 2]
    for mask in sorted(inputs, key=lambda value: value.name not in MASK_NAMES):
        derived = computed_from(facts, mask)
        for node, layout in attentions(facts.model, families):
            if any(node.inputs[each.input] in derived for each in layout.masks):
                return mask, node
    reason = "it has no fused attention without a cache that an input of [batch, tokens] masks"
    raise Refused(Code.VARIANT, reason)


def require_same_length(
    facts: Facts, from_mask: Container[ir.Value], tokens: ir.Value, masks: Iterable[ir.Value]
) -> None:
    """Refuses a mask that seems to count other things than the tokens, such as audio samples.

    `masks` are those that reach attention. This is no proof, so `Kept` also compares the shapes at
    run time, and skips nothing if they differ.
    """
    suspects = []
    for node in facts.between((), *masks):
        has_tokens = node.outputs[0] in from_mask and len(facts.shape(node.outputs[0]) or ()) > 1
        if has_tokens and op_name(node) in _RESIZING:
            suspects.append(node)
    for node in facts.between((), tokens):
        if op_name(node) == "Conv" and max(node.attributes.get_ints("strides") or [1]) > 1:
            suspects.append(node)
    if suspects:
        place = f"the {suspects[0].op_type} at '{suspects[0].outputs[0].name}'"
        raise Refused(Code.SHAPE, f"{place} may give the tokens another length than the mask")


def find_tokens(facts: Facts, families: Families, attention: ir.Node) -> ir.Value:
    """Returns the [batch, tokens, width] tensor from which an attention's queries are projected."""
    is_projected = False
    values: Iterable[ir.Value] = filter(None, attention.inputs[:1])
    while nodes := [node for value in values if (node := value.producer())]:
        if product := next((node for node in nodes if _is_product(facts, families, node)), None):
            nodes, is_projected = [product], True
        if is_projected:
            source = optional(nodes[0], 0)
            if source and len(facts.shape(source) or ()) == 3:
                return source
            values = filter(None, [source])
        else:
            inputs = (
                x for node in nodes if op_name(node) not in SHAPE_READERS for x in node.inputs
            )
            values = dict.fromkeys(filter(None, inputs))
    raise Refused(Code.SHAPE, "its queries are not projected from [batch, tokens, width]")


def _is_product(facts: Facts, families: Families, node: ir.Node) -> bool:
    if info := families.info(node):
        return info.takes_kept
    return op_name(node) in families.stock_ops and bool(row_ops.row_inputs(facts, node))
