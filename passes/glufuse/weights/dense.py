"""Float weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.files.strips import stacked
from glufuse.graph.body import Body
from glufuse.graph.facts import Facts, operands
from glufuse.graph.refusals import Code, Refused
from glufuse.weights.layout import K_STEP, round_up
from glufuse.weights.matrix import Lookup, Matrix, Product, by_column
from glufuse.weights.products import FLOAT_PRODUCTS, read_float_product
from glufuse.weights.stored import Weight, read_weight


@dataclass(frozen=True)
class Dense(Matrix):
    FORMAT = "float"
    PRODUCTS = FLOAT_PRODUCTS
    LOOKUPS = ("Gather",)
    MAY_ROUND = True
    COST = 1.02

    weight: Weight

    @classmethod
    def read_product(cls, facts: Facts, node: ir.Node) -> Product | None:
        return read_float_product(facts, node, _read)

    @classmethod
    def read_lookup(cls, facts: Facts, node: ir.Node) -> Lookup | None:
        table, indices = operands(node, 2)
        if node.attributes.get_int("axis", 0) not in (0, -2):
            return None
        return Lookup(_read(facts, table, True), indices)

    @property
    def stored(self) -> Sequence[Weight]:
        return [self.weight]

    @property
    def floats(self) -> Weight:
        return self.weight

    @property
    def is_padded(self) -> bool:
        return super().is_padded or self.K % K_STEP != 0

    def repeats(self, other: Matrix) -> bool:
        """Whether the two matrices hold the same bits, even if in different tensors.

        Exporters fold the Transpose between an embedding and its head into a second tensor.
        """
        if not isinstance(other, Dense) or self.columns != other.columns:
            return False
        if (self.weight.shape, self.weight.dtype) != (other.weight.shape, other.weight.dtype):
            return False
        bits = f"u{self.weight.dtype.itemsize:.0f}"
        ours, theirs = self.weight.strips(), other.weight.strips()
        if len(ours) != len(theirs):
            ours, theirs = [self.weight], [other.weight]
        for one, another in zip(ours, theirs, strict=True):
            pairs = zip(one.read().view(bits), another.read().view(bits), strict=True)
            if not all(np.array_equal(*pair) for pair in pairs):
                return False
        return True

    def describe(self, float_types: str) -> str:
        return float_types

    def pack(self, dtype: ir.DataType) -> dict[str, ir.TensorProtocol]:
        padded_K = round_up(self.K, K_STEP)
        is_whole = self.columns == range(self.stored_N)
        strips = map(_of_weight, self.weight.strips()) if is_whole else [self]
        parts = [strip._panels(strip.weight.read, dtype, [padded_K]) for strip in strips]
        return {"weights": stacked(parts)}

    def multiply(self, op: Body, x: ir.Value, parts: Sequence[ir.Value], index: int) -> ir.Value:
        # ONNX Runtime's heap keeps a copy of the weights for each node that it constant-folds. So
        # we use few nodes, and widen to float32 last.
        matrix = op.Flatten(op.Transpose(parts[0], perm=[1, 0, 2]), axis=1)
        if self.is_padded:
            matrix = op.Slice(matrix, op.integers([0, 0]), op.parameter(f"shape_{index}"))
        return op.MatMul(x, op.widen_weights(matrix, parts[0].dtype))

    def look_up(self, op: Body, indices: ir.Value, parts: Sequence[ir.Value]) -> ir.Value:
        ends = op.Gather(op.parameter("shape_0"), op.integers([1, 0]))
        table = op.Slice(by_column(op, parts[0]), op.integers([0, 0]), ends)
        return op.widen_weights(op.Gather(table, indices), parts[0].dtype)


def _read(facts: Facts, value: ir.Value, transposed: bool) -> Dense:
    weight = read_weight(facts, value)
    if len(weight.shape) != 2 or not weight.size:
        raise Refused(Code.SHAPE, f"the weight '{value.name}' is not a matrix")
    return _of_weight(weight.transpose() if transposed else weight)


def _of_weight(weight: Weight) -> Dense:
    K, N = weight.shape
    return Dense(K, N, range(N), weight)
