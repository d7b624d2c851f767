"""The matrices of all experts, packed one expert at a time. docs/ops.md has the layout."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from glufuse.files.strips import Stacked
from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.shapes.known import Array
from glufuse.weights.codes import BYTE
from glufuse.weights.dense import Dense
from glufuse.weights.layout import GROUP, PANEL, round_up
from glufuse.weights.matrix import Matrix
from glufuse.weights.nbits import NBits
from glufuse.weights.stored import Weight


@dataclass(frozen=True)
class Stack(Matrix):
    """One matrix for each expert, as MoE stores them: [expert, column, k].

    If `columns` has a step of 2, they are the gates, and each is followed by its value.
    """

    PRODUCTS = ()
    COST = 1.0

    weights: Weight

    @property
    def experts(self) -> int:
        return self.weights.shape[0]

    @property
    def is_gated(self) -> bool:
        return self.columns.step == 2

    @abstractmethod
    def _of_each_expert(self) -> list[Matrix]: ...

    def pack(self, dtype: ir.DataType) -> dict[str, ir.TensorProtocol]:
        by_role: dict[str, list[ir.TensorProtocol]] = {}
        for matrix in self._of_each_expert():
            step = self.columns.step
            parts = [
                dataclasses.replace(matrix, columns=range(first, self.stored_N, step)).pack(dtype)
                for first in range(step)
            ]
            for role in parts[0]:
                by_role.setdefault(role, []).append(_interleaved([part[role] for part in parts]))
        return {role: Stacked(tensors) for role, tensors in by_role.items()}

    def pack_bias(self, bias: Weight) -> Array:
        """Packs a bias like the scales of a matrix with one block."""
        padded = np.zeros((self.experts, round_up(self.N, PANEL) * self.columns.step), np.float32)
        padded[:, : self.stored_N] = bias.read()
        by_panel = padded.reshape(self.experts, -1, 1, PANEL, self.columns.step)
        return np.ascontiguousarray(by_panel.transpose(0, 1, 4, 2, 3))

    def attributes(self, index: int) -> Mapping[str, int | Array]:
        padded_N = round_up(self.N, PANEL) * self.columns.step
        return {
            f"padded_{index}": np.array([0, padded_N, -1], np.int64),
            f"ends_{index}": np.array(self.weights.shape[1:], np.int64),
        }

    @abstractmethod
    def unpack(self, op: Body, parts: Sequence[ir.Value], index: int) -> list[ir.Value]:
        """Records the inverse of `pack`, for the stack number `index` of a node."""

    def unpack_bias(self, op: Body, bias: ir.Value, index: int) -> ir.Value:
        return op.Flatten(self._by_column(op, bias, index), axis=1)

    def _by_column(
        self, op: Body, part: ir.Value, index: int, *, is_codes: bool = False
    ) -> ir.Value:
        """Records one part as [expert, column, the rest], without its padding."""
        order = [0, 1, 5, 2, 3, 6, 4] if is_codes else [0, 1, 4, 2, 3]
        padded = op.Reshape(op.Transpose(part, perm=order), op.parameter(f"padded_{index}"))
        if not self.is_padded:
            return padded
        # No part has longer rows than the weights, so these ends drop only padding.
        ends = op.parameter(f"ends_{index}")
        return op.Slice(padded, op.integers([0, 0]), ends, op.integers([1, 2]))

    @property
    def is_padded(self) -> bool:
        return super().is_padded or self.K % GROUP != 0


@dataclass(frozen=True)
class FloatStack(Stack):
    FORMAT = Dense.FORMAT
    MAY_ROUND = True

    @property
    def stored(self) -> Sequence[Weight]:
        return [self.weights]

    @property
    def floats(self) -> Weight:
        return self.weights

    def describe(self, float_types: str) -> str:
        return float_types

    def _of_each_expert(self) -> list[Matrix]:
        sizes = self.K, self.stored_N, self.columns
        return [Dense(*sizes, weight.transpose()) for weight in self.weights.unstacked()]

    def unpack(self, op: Body, parts: Sequence[ir.Value], index: int) -> list[ir.Value]:
        return [op.widen_weights(self._by_column(op, parts[0], index), parts[0].dtype)]


@dataclass(frozen=True)
class QuantizedStack(Stack):
    scales: Weight
    zero_points: Weight | None
    bits: int
    block_size: int  # zero if each column has one scale
    accuracy_level: int = field(default=0, compare=False)

    @property
    def stored(self) -> Sequence[Weight]:
        return [self.weights]

    @property
    def floats(self) -> Weight:
        return self.scales

    @property
    def format_name(self) -> str:
        return "QZ" if self.zero_points else "Q"

    @property
    def row_group(self) -> int | None:
        is_integer = self.accuracy_level == ops.INTEGER_ACCURACY_LEVEL
        return min(self.block_size or GROUP, GROUP) if is_integer else None

    def attributes(self, index: int) -> Mapping[str, int | Array]:
        own = {f"bits_{index}": self.bits, f"block_size_{index}": self.block_size}
        return {**super().attributes(index), **own, "accuracy_level": self.accuracy_level}

    def describe(self, float_types: str) -> str:
        return f"{self.bits}-bit, {float_types} scales"

    def _of_each_expert(self) -> list[Matrix]:
        zero_points = self.zero_points.unstacked() if self.zero_points else [None] * self.experts
        tensors = zip(self.weights.unstacked(), self.scales.unstacked(), zero_points, strict=True)
        sizes = self.K, self.stored_N, self.columns
        return [_ExpertCodes(*sizes, *own, self.bits, self.block_size) for own in tensors]

    def unpack(self, op: Body, parts: Sequence[ir.Value], index: int) -> list[ir.Value]:
        codes = self._by_column(op, parts[0], index, is_codes=True)
        scales, *zero_points = (self._by_column(op, part, index) for part in parts[1:])
        if zero_points and not self.block_size and self.bits == 4:
            pairs = op.Cast(
                op.Reshape(zero_points[0], op.integers([0, -1, 2])), to=int(ir.DataType.INT64)
            )
            low, high = (op.Gather(pairs, op.integers([n]), axis=2) for n in (0, 1))
            zero_points = [op.Cast(op.Add(low, op.Mul(high, op.integers(16))), to=int(BYTE))]
        if not self.block_size:
            scales, *zero_points = (op.Flatten(part, axis=1) for part in (scales, *zero_points))
        return [codes, op.widen_weights(scales, parts[1].dtype), *zero_points]


class _ExpertCodes(NBits):
    """One expert's weights. They lie as MatMulNBits has them, unless each column is one block."""

    def _code_bytes(self) -> Array:
        codes = super()._code_bytes()
        missing = self.padded_K * self.bits // 8 - codes.shape[1]
        return np.pad(codes, [(0, 0), (0, missing)]) if missing else codes

    def _columns_last(self, weight: Weight) -> Array:
        if weight is not self.zero_points or self.block_size or self.bits == 8:
            return super()._columns_last(weight)
        # Two columns share a byte.
        packed = weight.read()
        return np.stack([packed & 15, packed >> 4], axis=-1).reshape(1, -1)


def _interleaved(parts: Sequence[ir.TensorProtocol]) -> ir.TensorProtocol:
    """Joins the panels of one expert's matrices as [1, panel, matrix, the rest]."""
    panels, *rest = parts[0].shape.numpy()

    def build() -> ir.TensorProtocol:
        return ir.Tensor(np.stack([part.numpy() for part in parts], axis=1)[None], parts[0].dtype)

    return ir.LazyTensor(build, parts[0].dtype, ir.Shape([1, panels, len(parts), *rest]))
