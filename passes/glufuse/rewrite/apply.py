"""Putting fused nodes into a model, in the place of their sites."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from glufuse import ops
from glufuse.graphs import Names, remove_unused, substitute
from glufuse.match.facts import Facts
from glufuse.rewrite.bodies import make_function
from glufuse.rewrite.nodes import Replacement

_FIRST_IR_VERSION_WITH_FUNCTIONS = 8


def apply(model: ir.Model, facts: Facts, replacements: Sequence[Replacement]) -> None:
    """Readers must come before the sites that they read, so that their new inputs are updated."""
    if not replacements:
        return
    model.opset_imports[ops.DOMAIN] = ops.VERSION
    model.ir_version = max(model.ir_version, _FIRST_IR_VERSION_WITH_FUNCTIONS)
    names = Names(model)
    stored: dict[int, ir.Value] = {}
    leftovers: list[ir.Value] = []
    for replacement in replacements:
        site = replacement.site
        for role, tensor in replacement.weights.items():
            if id(tensor) not in stored:
                tensor.name = names.fresh(f"{site.output.name}.{role}")
                stored[id(tensor)] = ir.val(
                    tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor
                )
                model.graph.register_initializer(stored[id(tensor)])
        weights = [stored[id(tensor)] for tensor in replacement.weights.values()]
        leftovers += _replace(facts, replacement, weights, names)
        _define(model, replacement)
    remove_unused(model, leftovers)


def _replace(
    facts: Facts, replacement: Replacement, weights: list[ir.Value], names: Names
) -> list[ir.Value]:
    """Returns the values that have lost a reader."""
    site = replacement.site
    root = site.output.producer()
    assert root is not None and root.graph is not None
    graph, read = root.graph, [value for value in root.inputs if value]
    *before, fused = replacement.make_nodes(site.operands, weights)
    for node in before:
        node.name = node.outputs[0].name = names.fresh(f"{site.output.name}.gate")
    fused.name, fused.doc_string = root.name, root.doc_string
    fused.metadata_props.update(root.metadata_props)
    output = fused.outputs[0]
    substitute(site.output, output)
    # Other tools cannot infer past a custom node. Inferred names are only guesses, so they go.
    output.dtype = facts.dtype(site.output) or site.dtype
    if output.shape is None and (dims := facts.shape(site.output)) is not None:
        output.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in dims])
    graph.insert_before(root, [*before, fused])
    graph.remove(root, safe=True)
    return read


def _define(model: ir.Model, replacement: Replacement) -> None:
    if (ops.DOMAIN, replacement.op, "") not in model.functions:
        # onnx's reference evaluator wants every declared attribute on every node.
        attributes = sorted(replacement.attributes.keys() - {"workspace_max"})
        function = make_function(
            replacement.op,
            replacement.site,
            list(replacement.weights),
            attributes,
            model.opset_imports,
        )
        model.functions[function.identifier()] = function
