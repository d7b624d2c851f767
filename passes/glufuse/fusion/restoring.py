"""Restoring standard ops, by inlining each fused node's body and folding its unpacking steps."""

from __future__ import annotations

import onnx_ir as ir

from glufuse.errors import GlufuseError, reading_a_model
from glufuse.fusion import records
from glufuse.fusion.family import Families
from glufuse.graph import ops, versions
from glufuse.graph.editing import remove_unused
from glufuse.graph.inlining import inline
from glufuse.graph.no_ops import drop_no_ops
from glufuse.graph.shapes.constants import evaluator, lone_node, stored_tensor
from glufuse.progress import Progress
from glufuse.weights.restored import Recipe, RestoredWeights, narrow_codes

_PRODUCTS = ("Conv", "MatMul", "MoE", "QMoE")


@reading_a_model()
def restore_model(model: ir.Model, families: Families, progress: Progress) -> int:
    """Turns the model's fused nodes back into standard ops, and counts their sites."""
    versions.complete_imports(model)
    before = list(model.graph.all_nodes())
    if any(node.domain == ops.BLOCKED_LAYOUT for node in before):
        raise GlufuseError(
            "this model has ONNX Runtime's blocked layout for one class of CPU, which cannot be "
            "undone; go back to the model that it was made from"
        )
    fused = [node for node in before if node.domain == ops.DOMAIN]
    packed = [value for node in fused for value in node.inputs if value]
    inline(model, {name for name in model.functions if name[0] == ops.DOMAIN})
    for node in model.graph.all_nodes():
        if node.domain == ops.DOMAIN:
            raise GlufuseError(f"the model has no function for {node.op_type} at its own opset")
    if all(name[0] != ops.DOMAIN for name in model.functions):
        model.opset_imports.pop(ops.DOMAIN, None)
    old = set(before)

    def inlined() -> list[ir.Node]:
        return [node for node in model.graph.all_nodes() if node not in old]

    for family in families:
        family.before_unpacking(inlined())
    new = inlined()
    _fold(model, new, RestoredWeights(model, set(packed)), progress)
    facts = families.facts(model)
    drop_no_ops(facts, new)
    remove_unused(model, [*packed, *(value for node in new for value in node.outputs)])
    for family in families.with_kinds(info.kind for info in map(families.info, fused) if info):
        family.after_restore(facts)
    records.clear(model)
    # A DequantizeLinear has no accuracy level, so its product is the original's again.
    levels = {node.attributes.get_int("accuracy_level") for node in model.graph.all_nodes()}
    if ops.INTEGER_ACCURACY_LEVEL not in levels:
        records.set_changes(model, records.changes(model) - {records.ROUNDED_ACTIVATIONS})
    return sum(not (info and info.is_leftover) for info in map(families.info, fused))


def _fold(
    model: ir.Model, nodes: list[ir.Node], weights: RestoredWeights, progress: Progress
) -> None:
    """Replaces the values that `nodes` compute from stored tensors alone with new weights."""
    recipes: dict[ir.Value, Recipe] = {}
    for node in nodes:
        inputs = [recipes.get(value) or _stored(value) for value in node.inputs if value]
        if node.op_type == "DequantizeLinear":
            narrow_codes(node, recipes, model.opset_imports[""])
        elif inputs and all(inputs) and node.domain == "" and not node.outputs[0].is_graph_output():
            recipes[node.outputs[0]] = _recipe(model, node, list(filter(None, inputs)))
    folded = {value.producer() for value in recipes}
    needed = [value for value in recipes if not folded.issuperset(value.consumers())]
    # We go backwards, so that an output head holds its weights and a tied embedding derives them.
    for done, value in enumerate(reversed(needed)):
        progress("Unpacking", done, len(needed))
        array, last = recipes[value](), value.producer()
        # A 16-bit model's matrix or stack of them stays 16-bit, ahead of the Cast that widens it.
        is_matrix = all(node.op_type in _PRODUCTS for node in value.consumers())
        source = last.inputs[0] if last and last.op_type == "Cast" and is_matrix else None
        if source in recipes and (narrow := recipes[source]()).itemsize < array.itemsize:
            value, array = source, narrow
        value.replace_all_uses_with(weights.add(f"restored_{done}", array, recipes[value]))


def _stored(value: ir.Value) -> Recipe | None:
    tensor = stored_tensor(value)
    return None if tensor is None else tensor.numpy


def _recipe(model: ir.Model, node: ir.Node, inputs: list[Recipe]) -> Recipe:
    run = evaluator(lone_node(node), model.opset_imports)
    return lambda: run([recipe() for recipe in inputs])
