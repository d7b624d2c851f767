"""Back to standard ops: inline each fused node's body, and fold the unpacking of its weights."""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from glufuse import ops, versions
from glufuse.errors import GlufuseError, reading_a_model
from glufuse.graphs import Names, remove_unused, substitute
from glufuse.inlining import inline
from glufuse.match.facts import Facts
from glufuse.report import Progress
from glufuse.shapes.constants import evaluator, lone_node, stored_tensor
from glufuse.shapes.known import Array

# Computes a constant anew on each call, so that memory holds one weight at a time.
Recipe = Callable[[], Array]
_SMALL = 1024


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
    new = [node for node in model.graph.all_nodes() if node not in old]
    _fold(model, new, progress)
    _drop_no_ops(model, new)
    remove_unused(model, [*packed, *(value for node in new for value in node.outputs)])
    return len(fused)


def _fold(model: ir.Model, nodes: list[ir.Node], progress: Progress) -> None:
    recipes: dict[ir.Value, Recipe] = {}
    for node in nodes:
        inputs = [recipes.get(value) or _stored(value) for value in node.inputs if value]
        if inputs and all(inputs) and node.domain == "":
            recipes[node.outputs[0]] = _recipe(model, node, list(filter(None, inputs)))
    folded = {value.producer() for value in recipes}
    needed = [value for value in recipes if not folded.issuperset(value.consumers())]
    weights = _Weights(model)
    for done, value in enumerate(needed):
        progress("Unpacking", done, len(needed))
        array, last = recipes[value](), value.producer()
        # A 16-bit model's matrix stays 16-bit, ahead of the Cast that widens it.
        is_matrix = all(reader.op_type == "MatMul" for reader in value.consumers())
        source = last.inputs[0] if last and last.op_type == "Cast" and is_matrix else None
        if source in recipes and (narrow := recipes[source]()).itemsize < array.itemsize:
            value, array = source, narrow
        value.replace_all_uses_with(weights.add(f"restored_{done}", array, recipes[value]))


class _Weights:
    """The model's initializers by content, so that a weight that was shared is shared again."""

    def __init__(self, model: ir.Model) -> None:
        self._graph, self._names = model.graph, Names(model)
        self._by_content: dict[object, ir.Value] = {}
        self._by_transpose: dict[object, ir.Value] = {}
        self._unread: dict[object, list[tuple[ir.Value, ir.TensorProtocol]]] = defaultdict(list)
        for value in model.graph.initializers.values():
            if (tensor := stored_tensor(value)) is not None:
                self._unread[tensor.dtype, tensor.shape.numpy()].append((value, tensor))

    def add(self, name: str, array: Array, recipe: Recipe) -> ir.Value:
        dtype = ir.DataType.from_numpy(array.dtype)
        for shape in (array.shape, array.shape[::-1]):
            for value, tensor in self._unread.pop((dtype, shape), ()):
                stored = tensor.numpy()
                self._by_content.setdefault(_content(stored), value)
                if stored.ndim == 2:  # as a Gemm outside the block may have kept it
                    self._by_transpose.setdefault(_content(stored.T), value)
        content = _content(array)
        if content not in self._by_content and content in self._by_transpose:
            node = ir.node("Transpose", [self._by_transpose[content]])
            self._names.assign([node], name)
            self._graph.insert_before(self._graph[0], node)
            self._by_content[content] = node.outputs[0]
        if content not in self._by_content:
            name = self._names.fresh(name)
            self._by_content[content] = ir.Value(
                name=name, const_value=_tensor(name, array, recipe)
            )
            self._graph.register_initializer(self._by_content[content])
        return self._by_content[content]


def _content(array: Array) -> object:
    return array.dtype, array.shape, hashlib.sha256(array.ravel().view(np.uint8).data).digest()


def _stored(value: ir.Value) -> Recipe | None:
    tensor = stored_tensor(value)
    return None if tensor is None else tensor.numpy


def _recipe(model: ir.Model, node: ir.Node, inputs: list[Recipe]) -> Recipe:
    run = evaluator(lone_node(node), model.opset_imports)
    return lambda: run([recipe() for recipe in inputs])


def _tensor(name: str, array: Array, recipe: Recipe) -> ir.TensorProtocol:
    if array.size <= _SMALL or not array.any():
        return ir.tensor(array, name=name)
    dtype = ir.DataType.from_numpy(array.dtype)
    return ir.LazyTensor(lambda: ir.Tensor(recipe()), dtype, ir.Shape(array.shape), name=name)


def _drop_no_ops(model: ir.Model, nodes: list[ir.Node]) -> None:
    """A body casts, scales and adds a bias whether or not its node needs to."""
    facts, new = Facts(model), set(nodes)
    for node in nodes:
        source, output = node.inputs[0] if node.inputs else None, node.outputs[0]
        if source is None or not _changes_nothing(facts, node):
            continue
        if not output.is_graph_output():
            if output.shape is not None and source.producer() in new:
                source.type, source.shape = output.type, output.shape
            output.replace_all_uses_with(source)
        elif source.producer() in new and not source.is_graph_output():
            name = source.name
            substitute(output, source)
            output.name = name


def _changes_nothing(facts: Facts, node: ir.Node) -> bool:
    if node.op_type == "Cast":
        source = node.inputs[0]
        return source is not None and facts.dtype(source) == node.attributes.get_int("to")
    neutral = {"Mul": 1, "Add": 0}.get(node.op_type, math.nan)
    other = node.inputs[-1]
    tensor = stored_tensor(other) if other and not math.isnan(neutral) else None
    return tensor is not None and bool(np.all(tensor.numpy() == neutral))
