"""Finds the stored tensors that a model would hold twice if some nodes had packed copies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import onnx_ir as ir

from glufuse.graph.editing import op_name
from glufuse.graph.facts import DEQUANTIZERS, Facts
from glufuse.weights.matrix import Matrix
from glufuse.weights.stored import WEIGHT_STEPS


def held_twice(facts: Facts, matrices: Iterable[Matrix], inside: set[ir.Node]) -> set[ir.Value]:
    """Returns the tensors that a node not in `inside` reads, or that would be packed twice."""
    packings: dict[ir.Value, set[Matrix]] = defaultdict(set)
    for matrix in matrices:
        for weight in matrix.stored:
            packings[weight.source].add(matrix)
    twice = set()
    for source, packed in packings.items():
        share = sum(matrix.N / matrix.stored_N for matrix in packed)
        if share > 1 or _is_read_elsewhere(facts, source, inside):
            twice.add(source)
    return twice


def _is_read_elsewhere(facts: Facts, weight: ir.Value, inside: set[ir.Node]) -> bool:
    pending = [weight]
    while pending:
        value = pending.pop()
        steps = {node for node in facts.readers(value) if _passes_a_weight_on(node)}
        if value.is_graph_output() or not inside >= set(facts.readers(value)) - steps:
            return True
        pending.extend(step.outputs[0] for step in steps if step.inputs[0] is value)
    return False


def _passes_a_weight_on(node: ir.Node) -> bool:
    name = op_name(node)
    return name in (*WEIGHT_STEPS, *DEQUANTIZERS) or (name == "Max" and len(node.inputs) == 1)
