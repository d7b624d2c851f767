"""Block-quantized weights: integer codes, with a scale and a zero point for each block.

Packing them changes no value.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.shapes.known import Array
from glufuse.weights.layout import GROUP, K_STEP, round_up
from glufuse.weights.matrix import Matrix, by_column
from glufuse.weights.stored import Weight

BYTE = ir.DataType.UINT8
BLOCK_SIZES = (16, 32, 64, 128, 256, 512, 1024)
_WORD = 4  # bytes


@dataclass(frozen=True)
class Codes(Matrix):
    COST = 1.15
    UNPACKING_COST = 16

    codes: Weight
    scales: Weight
    zero_points: Weight | None
    bits: int
    block_size: int  # zero if one block spans all of K
    accuracy_level: int = field(default=0, compare=False)  # the packed bytes do not depend on it

    @abstractmethod
    def _code_bytes(self) -> Array:
        """Returns the codes as [column, byte], padded to `padded_K`.

        Of two codes in a byte, the first is in the low nibble.
        """

    @abstractmethod
    def _block_scales(self) -> Array:
        """Returns the scales as [block, column]."""

    @abstractmethod
    def _zero_point_part(self) -> ir.TensorProtocol | None: ...

    @property
    def blocks(self) -> int:
        return -(-self.K // self.block_size) if self.block_size else 1

    @property
    def padded_K(self) -> int:
        return round_up(self.K, self.block_size or GROUP)

    @property
    def zero_point_bytes(self) -> int:
        """The number of bytes that one column's zero points take."""
        return -(-self.blocks * self.bits // 8)

    @property
    def floats(self) -> Weight:
        return self.scales

    @property
    def row_group(self) -> int | None:
        is_integer = self.accuracy_level == ops.INTEGER_ACCURACY_LEVEL
        return min(self.block_size or GROUP, GROUP) if is_integer else None

    @property
    def format(self) -> object:
        return self.format_name, self.accuracy_level

    @property
    def arithmetic(self) -> Mapping[str, int]:
        return {"accuracy_level": self.accuracy_level}

    def at_level(self, level: int) -> Codes:
        """Returns the same weights, for products at another accuracy level."""
        return replace(self, accuracy_level=level)

    def attributes(self, index: int) -> Mapping[str, int | Array]:
        own = {f"bits_{index}": self.bits, f"block_size_{index}": self.block_size}
        return {**own, "accuracy_level": self.accuracy_level}

    def describe(self, float_types: str) -> str:
        return f"{self.bits}-bit, {float_types} scales"

    def pack(self, dtype: ir.DataType) -> dict[str, ir.TensorProtocol]:
        steps = (self.padded_K // K_STEP, self.bits // 4)
        parts = {
            "weights": self._panels(self._words, BYTE, steps, _WORD),
            "scales": self._panels(self._block_scales, dtype, [self.blocks]),
        }
        if (zero_points := self._zero_point_part()) is not None:
            parts["zero_points"] = zero_points
        return parts

    def _words(self) -> Array:
        """Returns the codes as [word, column, byte], where a word is four bytes.

        Eight 8-bit codes along K make two words, one of the even codes and one of the odd. That is
        the order in which the nibbles of 4-bit codes unpack.
        """
        by_step = self._code_bytes().reshape(self.stored_N, -1, _WORD, self.bits // 4)
        return by_step.transpose(1, 3, 0, 2).reshape(-1, self.stored_N, _WORD)


def by_columns(op: Body, parts: Sequence[ir.Value]) -> list[ir.Value]:
    """Records the inverse of `pack`. Each result is [column, the rest], and is still padded."""
    codes = op.Flatten(op.Transpose(parts[0], perm=[0, 3, 1, 4, 2]), axis=2)
    return [codes, *(by_column(op, part) for part in parts[1:])]


def require_block_size(block_size: int) -> None:
    if block_size not in BLOCK_SIZES:
        sizes = f"a power of two from {BLOCK_SIZES[0]} to {BLOCK_SIZES[-1]}"
        raise Refused(
            Code.FORMAT, f"its quantization blocks hold {block_size} weights, not {sizes}"
        )
