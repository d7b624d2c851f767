"""Stores the weights that `restore` unpacks, so that nodes which shared one share it again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container

import numpy as np
import onnx_ir as ir

from glufuse.graph.editing import Names
from glufuse.graph.shapes.constants import stored_tensor
from glufuse.graph.shapes.known import Array
from glufuse.weights.dequantized import FIRST_OPSET_WITH_BLOCKS

# Computes a constant anew on each call, so that memory holds one weight at a time.
Recipe = Callable[[], Array]
_MAX_EAGER_SIZE = 1024


class RestoredWeights:
    def __init__(self, model: ir.Model, packed: Container[ir.Value]) -> None:
        """`packed` are the packed tensors, which no restored weight may reuse.

        They must be named, because a tensor of one panel can have the same bytes as its matrix.
        """
        self._graph, self._names = model.graph, Names(model)
        self._by_checksum: dict[object, list[tuple[ir.Value, Recipe]]] = defaultdict(list)
        self._unread: dict[object, list[tuple[ir.Value, Recipe]]] = defaultdict(list)
        for value in model.graph.initializers.values():
            if value not in packed and (tensor := stored_tensor(value)) is not None:
                self._unread[tensor.dtype, tensor.size].append((value, tensor.numpy))

    def add(self, name: str, array: Array, recipe: Recipe) -> ir.Value:
        """Returns a value that holds `array`, from an existing initializer if possible."""
        for value, read in self._unread.pop((ir.DataType.from_numpy(array.dtype), array.size), ()):
            self._by_checksum[_checksum(read())].append((value, read))
        similar = self._by_checksum[_checksum(array)]
        for value, read in similar:
            if (found := self._derive(name, array, value, read())) is not None:
                return found
        name = self._names.fresh(name)
        value = ir.Value(name=name, const_value=_tensor(name, array, recipe))
        self._graph.register_initializer(value)
        similar.append((value, recipe if array.size > _MAX_EAGER_SIZE else lambda: array))
        return value

    def _derive(self, name: str, wanted: Array, value: ir.Value, stored: Array) -> ir.Value | None:
        if _is_same(stored, wanted):
            return value
        if ir.DataType.from_numpy(stored.dtype).bitwidth < 8:  # few ops accept 4-bit types
            return None
        if stored.ndim == 2 and _is_same(stored.T, wanted):
            node = ir.node("Transpose", [value])
        elif min(stored.ndim, wanted.ndim) >= 2 and _is_same(stored.ravel(), wanted.ravel()):
            shape = np.array(wanted.shape, np.int64)
            node = ir.node("Reshape", [value, self.add(f"{name}_shape", shape, lambda: shape)])
        else:
            return None
        self._names.assign([node], name)
        self._graph.insert_before(self._graph[0], node)
        return node.outputs[0]


def narrow_codes(dequantizer: ir.Node, recipes: dict[ir.Value, Recipe], opset: int) -> None:
    """Stores a DequantizeLinear's codes in 4 bits if they fit, and as signed if symmetric.

    A function body gives it one unsigned byte for each code.
    """
    codes, _, zero_points = dequantizer.inputs
    if codes not in recipes or zero_points not in recipes:
        return
    read, zeros = recipes[codes], recipes[zero_points]()
    has_nibbles = opset >= FIRST_OPSET_WITH_BLOCKS and max(read().max(), zeros.max()) < 16
    middle = 8 if has_nibbles else 128
    if (zeros == middle).all():
        signed = (ir.DataType.INT4 if has_nibbles else ir.DataType.INT8).numpy()
        recipes[codes] = lambda: (read() - np.uint8(middle)).view(np.int8).astype(signed)
        dequantizer.resize_inputs(2)
    elif has_nibbles:
        recipes[codes] = lambda: read().astype(ir.DataType.UINT4.numpy())
        recipes[zero_points] = lambda: zeros.astype(ir.DataType.UINT4.numpy())


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _checksum(array: Array) -> object:
    """Returns a key that does not depend on the order of the elements."""
    return array.dtype, array.size, int(_bits(array).sum(dtype=np.uint64))


def _is_same(a: Array, b: Array) -> bool:
    return np.array_equal(_bits(a), _bits(b))


def _tensor(name: str, array: Array, recipe: Recipe) -> ir.TensorProtocol:
    if array.size <= _MAX_EAGER_SIZE or not array.any():
        return ir.tensor(array, name=name)
    dtype = ir.DataType.from_numpy(array.dtype)
    return ir.LazyTensor(lambda: ir.Tensor(recipe()), dtype, ir.Shape(array.shape), name=name)
