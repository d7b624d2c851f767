"""Replacing compound ops with their parts, for as long as the pass matches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from glufuse.fusion.family import Decomposition, Families
from glufuse.fusion.options import Options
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
    def __init__(self, model: ir.Model, families: Families, options: Options) -> None:
        self._model, self._families, self._options = model, families, options
        self._rules: dict[str, Decomposition] = {}
        for family in families:
            if not set(family.kinds).issubset(options.skip):
                self._rules.update(family.compound_ops)
        self._decomposed: list[_Decomposed] = []

    def _record_all(self) -> Iterator[tuple[ir.Node, Body, dict[int, ir.Value]]]:
        nodes = [node for node in self._model.graph.all_nodes() if op_name(node) in self._rules]
        facts = self._families.facts(self._model) if nodes else None
        for node in nodes:
            op = Body(self._model.opset_imports[""])
            if facts and (results := self._rules[op_name(node)](facts, self._options, op, node)):
                yield node, op, results

    def decompose(self) -> None:
        # All are recorded before the first edit, which would put the facts out of date.
        recorded = list(self._record_all())
        names = Names(self._model) if recorded else None
        for node, op, results in recorded:
            assert names is not None and node.graph is not None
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
