"""Spelling out ONNX Runtime's ops that hold parts of several sites, for as long as we match.

SkipSimplifiedLayerNormalization is one site's residual and the next one's normalization.
MatMulNBitsMlp is those, and an MLP without its last projection.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from glufuse import ops
from glufuse.body import Body
from glufuse.facts import optional
from glufuse.graphs import Names, op_name, substitute
from glufuse.match.normalizations import DEFAULT_EPSILON
from glufuse.shapes.constants import stored_tensor

# Records a node's meaning, and returns its outputs by index. None leaves the node as it is.
Rule = Callable[[Body, ir.Node], dict[int, ir.Value] | None]


class _Spelled(NamedTuple):
    original: ir.Node
    parts: Sequence[ir.Node]
    results: dict[int, ir.Value]
    # For each of the original's inputs, a part that reads it and where: a site may replace it.
    readers: dict[int, tuple[ir.Node, int]]


class Spelling:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._spelled: list[_Spelled] = []

    def spell_out(self) -> None:
        nodes = [node for node in self._model.graph.all_nodes() if op_name(node) in _RULES]
        names = Names(self._model) if nodes else None
        for node in nodes:
            op = Body(self._model.opset_imports[""])
            results = _RULES[op_name(node)](op, node)
            if results is None or names is None or node.graph is None:
                continue
            names.assign(op.nodes, f"{node.outputs[0].name}.part")
            for part in op.nodes:
                part.metadata_props.update(node.metadata_props)
            for index, result in results.items():
                if _gives(node, index):
                    substitute(node.outputs[index], result)
            uses = {value: (part, n) for part in op.nodes for n, value in enumerate(part.inputs)}
            readers = {n: uses[value] for n, value in enumerate(node.inputs) if value}
            node.graph.insert_after(node, op.nodes)
            node.graph.remove(node, safe=True)
            self._spelled.append(_Spelled(node, op.nodes, results, readers))

    @contextlib.contextmanager
    def putting_back(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._put_back()

    def _put_back(self) -> None:
        """Those of which no part was fused."""
        for original, parts, results, readers in self._spelled:
            graph = parts[0].graph
            if graph is None or any(part.graph is None for part in parts):
                continue
            for index, (part, position) in readers.items():
                original.replace_input_with(index, part.inputs[position])
            graph.insert_before(parts[0], original)
            for index, result in results.items():
                if _gives(original, index):
                    substitute(result, original.outputs[index])
            graph.remove(parts, safe=True)


def _gives(node: ir.Node, index: int) -> bool:
    return index < len(node.outputs) and bool(node.outputs[index].name)


def _stored_type(value: ir.Value | None) -> ir.DataType | None:
    tensor = stored_tensor(value) if value else None
    return None if tensor is None else tensor.dtype


def _epsilon(op: Body, node: ir.Node, default: float) -> ir.Value:
    return op.number(node.attributes.get_float("epsilon", default))


def _skip_normalization(op: Body, node: ir.Node) -> dict[int, ir.Value] | None:
    """Not with a bias, on which versions of ONNX Runtime differ."""
    x, skip, weights = (optional(node, index) for index in range(3))
    is_plain = not any(node.inputs[3:]) and not _gives(node, 1) and not _gives(node, 2)
    if not (x and skip and weights and is_plain) or _stored_type(weights) != ops.FLOAT32:
        return None
    total = op.Add(x, skip)
    return {0: op.normalize(total, weights, _epsilon(op, node, 1e-12)), 3: total}


def _four_bit_mlp(op: Body, node: ir.Node) -> dict[int, ir.Value] | None:
    x, skip, weights, *stored = (optional(node, index) for index in range(9))
    dtype, attributes = _stored_type(stored[1]), node.attributes
    is_whole = x and all(stored[index] for index in (0, 1, 3, 4)) and len(node.inputs) <= 9
    if not x or not is_whole or not dtype or attributes.get_string("activation") != "silu":
        return None
    if (skip and not weights) or (_gives(node, 1) and not skip):
        return None
    results = {}
    if skip:
        x = results[1] = op.Add(x, skip)
    if weights and dtype == ops.FLOAT32:
        x = op.normalize(x, weights, _epsilon(op, node, DEFAULT_EPSILON))
    elif weights:
        wide = op.normalize(op.widen(x), op.widen(weights), _epsilon(op, node, DEFAULT_EPSILON))
        x = op.Cast(wide, to=int(dtype))
    sizes = {
        name: attributes.get_int(name, 0) for name in ("K", "N", "block_size", "accuracy_level")
    }
    sizes["bits"] = attributes.get_int("bits", 4)
    projected = []
    for codes, scales, bias in (stored[:3], stored[3:]):
        product = op.MatMulNBits(x, codes, scales, domain=ops.MICROSOFT, **sizes)
        projected.append(op.Add(product, bias) if bias else product)
    gate, value = projected
    return {**results, 0: op.Mul(op.Mul(gate, op.Sigmoid(gate)), value)}


_RULES: dict[str, Rule] = {
    f"{ops.MICROSOFT}.SkipSimplifiedLayerNormalization": _skip_normalization,
    f"{ops.MICROSOFT}.MatMulNBitsMlp": _four_bit_mlp,
}
