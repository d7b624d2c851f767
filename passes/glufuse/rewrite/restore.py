"""Back to standard ops: inline each fused node's body, and fold its Ifs and its unpacking."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from glufuse import layouts, ops, records, versions
from glufuse.errors import GlufuseError, reading_a_model
from glufuse.facts import Facts
from glufuse.families.convolution import ALL
from glufuse.graphs import remove_unused, subgraphs, substitute
from glufuse.inlining import inline
from glufuse.report import Progress
from glufuse.rewrite.borders import remove_barriers
from glufuse.rewrite.restored_weights import Recipe, RestoredWeights, narrow_codes
from glufuse.rewrite.transposes import cancel_transposes
from glufuse.shapes.constants import evaluator, lone_node, stored_tensor


@reading_a_model()
def restore_model(model: ir.Model, progress: Progress) -> int:
    """Returns how many fused nodes there were."""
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
    choices = [node for node in model.graph.all_nodes() if node not in old and subgraphs(node)]
    for choice in choices:
        _take_branch(choice)
    new = [node for node in model.graph.all_nodes() if node not in old]
    _widen_tables(new)
    _fold(model, new, RestoredWeights(model, set(packed)), progress)
    _drop_no_ops(model, new)
    remove_unused(model, [*packed, *(value for node in new for value in node.outputs)])
    if any(ops.convolves(node.op_type) or ops.pools(node.op_type) for node in fused):
        _restore_channels_first(model)
    records.clear(model)
    return len(fused)


def _restore_channels_first(model: ir.Model) -> None:
    moves = remove_barriers(model)
    moves += [node for node in model.graph.all_nodes() if node.op_type == "Transpose"]
    cancel_transposes(model, layouts.TO_LAST)
    # Those that gave an output of the graph have become copies.
    copies = [node for node in moves if node.graph and node.op_type == "Identity"]
    sources = [value.producer() for node in copies for value in node.inputs if value]
    _drop_no_ops(model, copies, renamable=filter(None, sources))
    remove_unused(model, [node.outputs[0] for node in copies])


def _take_branch(choice: ir.Node) -> None:
    """A body's If tests whether an attribute equals a number."""
    test = choice.inputs[0].producer() if choice.op_type == "If" and choice.inputs[0] else None
    sides = [_stored(value) for value in test.inputs if value] if test else []
    if test is None or test.op_type != "Equal" or choice.graph is None or not all(sides):
        return
    first, second = (read() for read in filter(None, sides))
    branch = choice.attributes["then_branch" if first == second else "else_branch"].as_graph()
    nodes, result = list(branch), branch.outputs.pop()
    branch.remove(nodes)
    choice.graph.insert_before(choice, nodes)
    substitute(choice.outputs[0], result)
    for node in (node for body in subgraphs(choice) for node in body):
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
    choice.graph.remove(choice, safe=True)


def _widen_tables(nodes: list[ir.Node]) -> None:
    """A body widens the rows that it has looked up. The original's table was wide itself."""
    for lookup in list(nodes):
        readers = lookup.outputs[0].consumers()
        if lookup.op_type == "Gather" and [reader.op_type for reader in readers] == ["Cast"]:
            cast = ir.node("Cast", lookup.inputs[:1], dict(readers[0].attributes))
            cast.outputs[0].name = f"{lookup.outputs[0].name}.table"
            assert lookup.graph is not None
            lookup.graph.insert_before(lookup, cast)
            lookup.replace_input_with(0, cast.outputs[0])
            nodes.insert(nodes.index(lookup), cast)


def _fold(
    model: ir.Model, nodes: list[ir.Node], weights: RestoredWeights, progress: Progress
) -> None:
    recipes: dict[ir.Value, Recipe] = {}
    for node in nodes:
        inputs = [recipes.get(value) or _stored(value) for value in node.inputs if value]
        if node.op_type == "DequantizeLinear":
            narrow_codes(node, recipes, model.opset_imports[""])
        elif inputs and all(inputs) and node.domain == "" and not node.outputs[0].is_graph_output():
            recipes[node.outputs[0]] = _recipe(model, node, list(filter(None, inputs)))
    folded = {value.producer() for value in recipes}
    needed = [value for value in recipes if not folded.issuperset(value.consumers())]
    # Backwards, so that an output head holds its weights, and an embedding derives them.
    for done, value in enumerate(reversed(needed)):
        progress("Unpacking", done, len(needed))
        array, last = recipes[value](), value.producer()
        # A 16-bit model's matrix stays 16-bit, ahead of the Cast that widens it.
        is_matrix = all(reader.op_type == "MatMul" for reader in value.consumers())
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


def _drop_no_ops(model: ir.Model, nodes: list[ir.Node], renamable: Iterable[ir.Node] = ()) -> None:
    """A body casts, moves, scales and adds whether or not its node needs to."""
    facts, new = Facts(model), {*nodes, *renamable}
    for node in nodes:
        source, output = node.inputs[0] if node.inputs else None, node.outputs[0]
        if source is None or not _changes_nothing(facts, node):
            continue
        if not output.is_graph_output():
            if output.shape is not None and source.producer() in new:
                source.type, source.shape = output.type, output.shape
            output.replace_all_uses_with(source)
        elif (
            source.producer() in new and not source.is_graph_output() and source.graph is node.graph
        ):
            name = source.name
            substitute(output, source)
            output.name = name


def _changes_nothing(facts: Facts, node: ir.Node) -> bool:
    if node.op_type in ("Identity", "Sum") and len(node.inputs) == 1:
        return True
    if node.op_type == "Cast":
        source = node.inputs[0]
        return source is not None and facts.dtype(source) == node.attributes.get_int("to")
    if node.op_type == "Slice" and len(node.inputs) == 4:
        return [value and facts.integers(value) for value in node.inputs[1:3]] == [[0], [ALL]]
    if node.op_type == "Transpose":
        order = node.attributes.get_ints("perm")
        return order is not None and list(order) == sorted(order)
    neutral = {"Mul": 1, "Add": 0, "Reshape": 0}.get(node.op_type, math.nan)
    other = node.inputs[-1]
    tensor = stored_tensor(other) if other and not math.isnan(neutral) else None
    if tensor is None or not np.all(tensor.numpy() == neutral):
        return False
    return node.op_type == "Reshape" or _fits(facts, tensor.shape.numpy(), node.inputs[0])


def _fits(facts: Facts, shape: Sequence[int], value: ir.Value | None) -> bool:
    """Whether broadcasting with this shape is proved to leave the value's as it is."""
    sizes = (value and facts.shape(value)) or ()
    pairs = zip(shape[::-1], sizes[::-1], strict=False)
    return len(shape) <= len(sizes) and all(size in (1, proved) for size, proved in pairs)
