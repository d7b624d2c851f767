"""The values of small constants, also behind Casts and arithmetic on proved sizes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.shapes.known import MAX_CONSTANT_ELEMENTS, UNPROVED, Array, Known

# These ops only move the elements of their first input, or for Concat of all inputs. So they can
# also be folded when some of those elements are unproved sizes.
_SELECTIONS = {"Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}
_SELECTIONS |= {"Transpose"}
_ARITHMETIC = {"Add", "Cast", "Div", "Floor", "Mul", "Neg", "Reciprocal", "Sqrt", "Sub"}
# ONNX Runtime folds any op. These are the others that exporters compute sizes with.
_OTHERS = {"Abs", "Ceil", "Equal", "Greater", "Less", "Max", "Min", "Mod", "Not", "Round", "Where"}
_OTHERS |= {"ReduceProd"}
# These can turn a small difference in rounding into a large one.
_MAGNIFYING = {"Add", "Floor", "Sub"}


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """Returns the tensor of an initializer or a Constant node, or else None.

    An initializer that is also a graph input gives None, since a caller can override it.
    """
    node = value.producer()
    if node is None:
        return None if value.is_graph_input() else value.const_value
    if op_name(node) != "Constant" or "sparse_value" in node.attributes:
        return None
    # get_const_tensor would rename a Constant's tensor.
    return node.attributes.get_tensor("value") or ir.convenience.get_const_tensor(value)


def lone_node(node: ir.Node) -> onnx.NodeProto:
    """Returns a copy of a node that reads in0, in1, ... and gives out0, out1, ..."""
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend(f"in{index}" if value else "" for index, value in enumerate(node.inputs))
    proto.output.extend(f"out{index}" for index in range(len(node.outputs)))
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    return proto


def evaluator(
    node: onnx.NodeProto, opsets: Mapping[str, int]
) -> Callable[[Sequence[Array]], Array]:
    """A function that runs a lone node on arrays, and returns its first output."""
    untyped, names = onnx.helper.make_empty_tensor_value_info, list(filter(None, node.input))
    graph = onnx.helper.make_graph([node], "one", list(map(untyped, names)), [untyped("out0")])
    reference = ReferenceEvaluator(graph, opsets=dict(opsets))

    def run(arrays: Sequence[Array]) -> Array:
        with np.errstate(all="ignore"):
            outputs = reference.run(None, dict(zip(names, arrays, strict=True)))
        return np.asarray(next(iter(outputs)))

    return run


def fold(
    node: ir.Node, inputs: Sequence[Known], opsets: Mapping[str, int], *, proves: bool
) -> Known | None:
    """Returns the node's first output if it is a small constant, or else None.

    With `proves=False` it also folds the ops in `_OTHERS`, as ONNX Runtime does.
    """
    name, given = op_name(node), [k for k, value in zip(inputs, node.inputs, strict=True) if value]
    if name == "Shape" and given:
        return _shape(node, given[0])
    if proves and name in _OTHERS:
        return None
    result = _evaluate(node, given, opsets)
    if result is None or result.size > MAX_CONSTANT_ELEMENTS or result.dtype.kind in "OSU":
        return None
    folded = Known.of_array(result, from_shape=any(known.is_partial for known in given))
    reads_rough = any(known.is_rough for known in given[: 1 if name == "CastLike" else None])
    if reads_rough and (name in _MAGNIFYING or result.dtype.kind in "biu"):
        return None
    rounds = folded.dtype == ops.FLOAT16 and name not in _SELECTIONS
    return dataclasses.replace(folded, is_rough=reads_rough or rounds)


def _evaluate(node: ir.Node, given: Sequence[Known], opsets: Mapping[str, int]) -> Array | None:
    name = op_name(node)
    if name == "CastLike" and len(given) == 2:
        array, dtype = given[0].constant, given[1].dtype
        if array is None or dtype is None or not dtype.is_floating_point():
            return None
        with np.errstate(all="ignore"):
            return array.astype(dtype.numpy())
    if name == "ConstantOfShape" and len(given) == 1:
        sizes = given[0].constant
        if sizes is None or abs(math.prod(sizes.ravel().tolist())) > MAX_CONSTANT_ELEMENTS:
            return None
    elif name not in _SELECTIONS and name not in _ARITHMETIC and name not in _OTHERS:
        return None
    moved = len(given) if name == "Concat" else int(name in _SELECTIONS)
    arrays = []
    for index, known in enumerate(given):
        if (array := known.elements if index < moved else known.constant) is None:
            return None
        arrays.append(array)
    try:
        return evaluator(lone_node(node), opsets)(arrays)
    except Exception:  # a malformed node is no constant
        return None


def _shape(node: ir.Node, operand: Known) -> Known | None:
    if operand.sizes is None:
        return None
    chosen = operand.sizes[node.attributes.get_int("start") : node.attributes.get_int("end")]
    sizes = [UNPROVED if size is None else size for size in chosen]
    return Known.of_array(np.array(sizes, np.int64), from_shape=True)
