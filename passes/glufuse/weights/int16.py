"""Float weights rounded to 16-bit integers, with a scale for each 128 weights of a column.

The scale keeps the Euclidean norm of those 128 integers within 46,300. The kernel does the same for
each 128 values of a row, so by Cauchy-Schwarz no sum of their products can overflow int32.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.shapes.known import Array
from glufuse.weights.dense import Dense
from glufuse.weights.layout import CHUNK, K_STEP, round_up
from glufuse.weights.matrix import Matrix
from glufuse.weights.stored import Weight

_MAX_NORM, _MAX_CODE = 46300, 32767
# With scales in this range, the kernel's products of scales neither underflow nor overflow.
_MIN_SCALE, _MAX_SCALE = 2.0**-100, 2.0**90
# A scale of this many significant bits times a 15-bit code is exact in float32.
_SCALE_BITS = 9
# A weight smaller than this many quantization steps has lost most of its bits.
_FEW_STEPS = 8
_SAMPLES = 1 << 14


@dataclass(frozen=True)
class Int16(Matrix):
    FORMAT = "I16"
    PRODUCTS = Dense.PRODUCTS
    LOOKUPS = Dense.LOOKUPS
    IS_APPROXIMATE = True
    COST = 0.7

    dense: Dense

    @classmethod
    def of(cls, dense: Matrix) -> Int16:
        assert isinstance(dense, Dense)
        return cls(dense.K, dense.stored_N, dense.columns, dense)

    @property
    def original(self) -> Matrix:
        return self.dense

    @property
    def stored(self) -> Sequence[Weight]:
        return self.dense.stored

    @property
    def floats(self) -> None:
        return None

    @property
    def arithmetic(self) -> Mapping[str, int]:
        return {"rounded_bits": 16}

    def describe(self, float_types: str) -> str:
        return "int16"

    def _chunks(self) -> Iterator[Array]:
        matrix = self.dense.weight.read()
        for start in range(0, self.K, CHUNK):
            yield matrix[start : start + CHUNK].astype(np.float32, copy=False)

    @functools.cached_property
    @np.errstate(all="ignore")
    def _scales(self) -> Array:
        """The scales as [chunk, column]."""
        steps = []
        for chunk in self._chunks():
            norms = np.sqrt(np.einsum("kn,kn->n", chunk, chunk, dtype=np.float64))
            largest = np.maximum(chunk.max(0), -chunk.min(0)).astype(np.float64)
            steps.append(np.maximum(norms / _MAX_NORM, largest / _MAX_CODE))
        fractions, exponents = np.frexp(np.maximum(steps, _MIN_SCALE))
        scales: Array = np.ldexp(np.ceil(fractions * 2**_SCALE_BITS), exponents - _SCALE_BITS)
        return scales.astype(np.float32)

    @functools.cached_property
    def why_unfit(self) -> str | None:
        name = self.dense.weight.source.name
        if not (self._scales <= _MAX_SCALE).all():
            return f"the weight '{name}' holds a value that is huge or not finite"
        typical = self._typical_size()
        # Only chunks with a coarse scale need a closer look. In the others, the rounding error is
        # far below the matrix's typical weight.
        coarse = _FEW_STEPS * self._scales > typical
        if not coarse.any():
            return None
        for chunk, scales, chosen in zip(self._chunks(), self._scales, coarse, strict=True):
            steps = np.abs(chunk[:, chosen]) / scales[chosen]
            if (2 * ((steps > 0) & (steps < _FEW_STEPS)).sum(0) > (steps > 0).sum(0)).any():
                return f"the weight '{name}' spans too wide a range for 16 bits"
        return None

    def _typical_size(self) -> float:
        flat = self.dense.weight.read().ravel("K")
        if flat.size > _SAMPLES:
            flat = flat[np.random.default_rng(0).integers(flat.size, size=_SAMPLES)]
        sizes = np.abs(flat[flat != 0].astype(np.float32))
        return float(np.median(sizes)) if sizes.size else np.inf

    def pack(self, dtype: ir.DataType) -> dict[str, ir.TensorProtocol]:
        pairs = round_up(self.K, 2 * K_STEP) // 2
        return {
            "weights": self._panels(self._pairs, ir.DataType.INT16, [pairs], 2),
            "scales": self._panels(lambda: self._scales, ops.FLOAT32, [-(-self.K // CHUNK)]),
        }

    def _pairs(self) -> Array:
        pairs = np.zeros((-(-self.K // 2), self.stored_N, 2), np.int16)
        for index, (chunk, scales) in enumerate(zip(self._chunks(), self._scales, strict=True)):
            for parity in (0, 1):
                codes = chunk[parity::2] / scales
                pairs[index * CHUNK // 2 :][: len(codes), :, parity] = np.rint(codes, out=codes)
        return pairs

    def multiply(self, op: Body, x: ir.Value, parts: Sequence[ir.Value], index: int) -> ir.Value:
        return op.MatMul(x, _rounded_weights(op, parts, index))

    def look_up(self, op: Body, indices: ir.Value, parts: Sequence[ir.Value]) -> ir.Value:
        return op.Gather(op.Transpose(_rounded_weights(op, parts, 0), perm=[1, 0]), indices)


def _rounded_weights(op: Body, parts: Sequence[ir.Value], index: int) -> ir.Value:
    shape, zero = op.parameter(f"shape_{index}"), op.integers([0, 0])
    codes = op.Slice(op.Flatten(op.Transpose(parts[0], perm=[1, 3, 0, 2]), axis=2), zero, shape)
    # There are at most K chunks, so slicing to [K, N] drops only the padding columns.
    scales = op.Slice(op.Flatten(op.Transpose(parts[1], perm=[1, 0, 2]), axis=1), zero, shape)
    rows = op.Range(op.integers(0), op.Gather(shape, op.integers(0)), op.integers(1))
    return op.Mul(op.widen(codes), op.Gather(scales, op.Div(rows, op.integers(CHUNK))))
