"""The tensors that fused nodes read, each made once however many nodes read it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.files.strips import stacked
from glufuse.graph import ops
from glufuse.graph.shapes.known import Array
from glufuse.weights.int16 import Int16
from glufuse.weights.matrix import Matrix
from glufuse.weights.stored import Weight, narrowest_type, why_not_roundable


@dataclass(frozen=True)
class Packed:
    parts: Mapping[str, ir.TensorProtocol]
    dtype: ir.DataType  # the type in which `Matrix.floats` is stored
    is_rounded: bool = False
    why_unrounded: str | None = None  # why rounding was not possible, if it was requested


class Store:
    def __init__(self, opset: int, round_to: ir.DataType | None) -> None:
        self._opset, self._round_to = opset, round_to
        self._vectors: dict[object, ir.TensorProtocol] = {}
        self.narrowest_type = functools.cache(functools.partial(narrowest_type, opset=opset))
        self.matrix = functools.cache(self._pack)
        # The cache makes sure that each matrix's scales are computed only once.
        self.int16 = functools.cache(Int16.of)
        self._layouts: dict[object, ir.TensorProtocol] = {}
        self.table = functools.cache(self._narrow)

    def _pack(self, matrix: Matrix) -> Packed:
        if matrix.floats is None:
            return Packed(matrix.pack(ops.FLOAT32), ops.FLOAT32, is_rounded=matrix.IS_APPROXIMATE)
        dtype = self.narrowest_type(matrix.floats)
        if dtype != ops.FLOAT32 or self._round_to is None or not matrix.MAY_ROUND:
            return Packed(matrix.pack(dtype), dtype)
        if reason := why_not_roundable(matrix.floats, self._round_to, self._opset):
            return Packed(matrix.pack(dtype), dtype, why_unrounded=reason)
        return Packed(matrix.pack(self._round_to), self._round_to, is_rounded=True)

    def _narrow(self, table: Weight) -> ir.TensorProtocol:
        dtype = self.narrowest_type(table.transpose())
        return stacked([_lazy(strip.transpose(), dtype) for strip in table.transpose().strips()])

    def shared(self, key: object, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """Returns the first tensor that was given with this key, which stands for its contents."""
        return self._layouts.setdefault(key, tensor)

    def vector(self, array: Array) -> ir.TensorProtocol:
        return self._vectors.setdefault((array.shape, array.tobytes()), ir.tensor(array))


def _lazy(weight: Weight, dtype: ir.DataType) -> ir.TensorProtocol:
    def build() -> ir.TensorProtocol:
        return ir.Tensor(np.ascontiguousarray(weight.read(), dtype.numpy()), dtype)

    return ir.LazyTensor(build, dtype, ir.Shape(weight.shape))
