"""Replacing compound ops with their parts, for as long as the pass matches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from glufuse.fusion.family import Decomposition
from glufuse.graph.body import Body
from glufuse.graph.editing import Names, op_name, substitute
from glufuse.graph.facts import has_output


class _Decomposed(NamedTuple):
    original: ir.Node
    parts: Sequence[ir.Node]
    results: dict[int, ir.Value]
    # For each input of the original, a part that reads it and the index at which it does. The value
    # is looked up there when the original is put back, since a fusion may have replaced it.
    readers: dict[int, tuple[ir.Node, int]]


class Decomposer:
    def __init__(self, model: ir.Model, rules: Mapping[str, Decomposition]) -> None:
        self._model, self._rules = model, rules
        self._decomposed: list[_Decomposed] = []

    def decompose(self) -> None:
        nodes = [node for node in self._model.graph.all_nodes() if op_name(node) in self._rules]
        names = Names(self._model) if nodes else None
        for node in nodes:
            op = Body(self._model.opset_imports[""])
            results = self._rules[op_name(node)](op, node)
            if results is None or names is None or node.graph is None:
                continue
            names.assign(op.nodes, f"{node.outputs[0].name}.part")
            for part in op.nodes:
                part.metadata_props.update(node.metadata_props)
            for index, result in results.items():
                if has_output(node, index):
                    substitute(node.outputs[index], result)
            uses = {value: (part, n) for part in op.nodes for n, value in enumerate(part.inputs)}
            readers = {n: uses[value] for n, value in enumerate(node.inputs) if value}
            node.graph.insert_after(node, op.nodes)
            node.graph.remove(node, safe=True)
            self._decomposed.append(_Decomposed(node, op.nodes, results, readers))

    @contextlib.contextmanager
    def putting_back(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._put_back()

    def _put_back(self) -> None:
        """Puts back each compound op of which no part was fused."""
        for original, parts, results, readers in self._decomposed:
            graph = parts[0].graph
            if graph is None or any(part.graph is None for part in parts):
                continue
            for index, (part, position) in readers.items():
                original.replace_input_with(index, part.inputs[position])
            graph.insert_before(parts[0], original)
            for index, result in results.items():
                if has_output(original, index):
                    substitute(result, original.outputs[index])
            graph.remove(parts, safe=True)
