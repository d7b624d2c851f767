"""The values of small constants, also behind Casts and arithmetic on static shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from glufuse.match.sites import Array, Dims

_MOST_ELEMENTS = 64
_MOST_DEPTH = 24
# Stands for a dynamic size in the result of Shape. Only selections may see it.
_DYNAMIC = np.iinfo(np.int64).min
_SELECTIONS = {"Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_ARITHMETIC = {"Add", "Cast", "Concat", "Div", "Floor", "Mul", "Neg", "Reciprocal", "Sqrt", "Sub"}


def constant_attribute(node: ir.Node | None) -> ir.TensorProtocol | None:
    is_constant = node is not None and (node.domain, node.op_type) == ("", "Constant")
    return node.attributes.get_tensor("value") if node and is_constant else None


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of an initializer or a Constant. A caller can override one that is an input."""
    if value.is_graph_input():
        return None
    # get_const_tensor would rename a Constant's tensor.
    return constant_attribute(value.producer()) or ir.convenience.get_const_tensor(value)


def evaluator(node: ir.Node, opsets: Mapping[str, int]) -> Callable[[Sequence[Array]], Array]:
    """A function that runs a copy of `node` on arrays, and returns its first output."""
    proto = ir.serde.serialize_node(node)
    names = [f"in{index}" for index in range(len(proto.input))]
    proto.input[:], proto.output[:] = names, ["out"]
    untyped = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph([proto], "one", list(map(untyped, names)), [untyped("out")])
    reference = ReferenceEvaluator(graph, opsets=dict(opsets))

    def run(arrays: Sequence[Array]) -> Array:
        with np.errstate(all="ignore"):
            outputs = reference.run(None, dict(zip(names, arrays, strict=True)))
        return np.asarray(next(iter(outputs)))

    return run


class Constants:
    def __init__(
        self,
        opsets: Mapping[str, int],
        dtype: Callable[[ir.Value], ir.DataType | None],
        shape: Callable[[ir.Value], Dims | None],
    ) -> None:
        self._opsets, self._dtype, self._shape = opsets, dtype, shape
        self._known: dict[ir.Value, Array | None] = {}

    def get(self, value: ir.Value) -> Array | None:
        array = self._partial(value, _MOST_DEPTH)
        return None if array is None or _has_dynamic(array) else array

    def _partial(self, value: ir.Value, depth: int) -> Array | None:
        if value not in self._known:
            if depth == 0:
                return None
            self._known[value] = self._evaluate(value, depth)
        return self._known[value]

    def _evaluate(self, value: ir.Value, depth: int) -> Array | None:
        if (tensor := stored_tensor(value)) is not None:
            small = math.prod(tensor.shape.numpy()) <= _MOST_ELEMENTS
            return tensor.numpy() if small and tensor.dtype != ir.DataType.STRING else None
        node = value.producer()
        inputs = [operand for operand in node.inputs if operand] if node else []
        if node is None or node.domain != "" or not inputs or len(inputs) < len(node.inputs):
            return None
        if node.op_type == "Shape":
            return self._sizes(node, inputs[0])
        if node.op_type == "CastLike":
            array, dtype = self._partial(inputs[0], depth - 1), self._dtype(value)
            return None if array is None or dtype is None else array.astype(dtype.numpy())
        if node.op_type not in _SELECTIONS | _ARITHMETIC:
            return None
        arrays: list[Array] = []
        for operand in inputs:
            array = self._partial(operand, depth - 1)
            if array is None or (_has_dynamic(array) and (arrays or node.op_type in _ARITHMETIC)):
                return None
            arrays.append(array)
        try:
            result = evaluator(node, self._opsets)(arrays)
        except Exception:  # a malformed node is no constant
            return None
        return result if result.size <= _MOST_ELEMENTS else None

    def _sizes(self, node: ir.Node, operand: ir.Value) -> Array | None:
        dims = self._shape(operand)
        if dims is None:
            return None
        chosen = dims[node.attributes.get_int("start") : node.attributes.get_int("end")]
        return np.array([dim if isinstance(dim, int) else _DYNAMIC for dim in chosen], np.int64)


def _has_dynamic(array: Array) -> bool:
    return array.dtype == np.int64 and bool((array == _DYNAMIC).any())
