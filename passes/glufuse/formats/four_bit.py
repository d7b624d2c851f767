"""MatMulNBits's 4-bit weights. Packing only moves their bytes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import onnx_ir as ir

from glufuse import ops
from glufuse.body import Body, Reference
from glufuse.facts import Facts, operands, optional
from glufuse.formats.matrix import Lookup, Matrix, Product, by_column
from glufuse.formats.weights import Weight, read_weight
from glufuse.refusals import Code, Refused
from glufuse.shapes.known import Array
from glufuse.tiling.gemm import DEPTH_STEP

_BLOCK_SIZES = (32, 64, 128)
_BYTE = ir.DataType.UINT8


@dataclass(frozen=True)
class FourBit(Matrix):
    PRODUCTS = ("com.microsoft.MatMulNBits",)
    LOOKUPS = ("com.microsoft.GatherBlockQuantized",)
    COST = 1.15

    codes: Weight
    scales: Weight
    zero_points: Weight | None
    block_size: int
    accuracy_level: int = field(default=0, compare=False)  # the packed bytes do not depend on it

    @classmethod
    def read_product(cls, facts: Facts, node: ir.Node) -> Product | None:
        attributes = node.attributes
        x, codes, scales = operands(node, 3)
        level = attributes.get_int("accuracy_level", 0)
        if optional(node, 4):
            raise Refused(Code.FORMAT, "its weights are reordered by g_idx")
        if attributes.get_int("weight_prepacked") or not 0 <= level <= ops.INTEGER_ACCURACY_LEVEL:
            raise Refused(
                Code.FORMAT,
                "its weights are in a layout or at a level that is not MatMulNBits's own",
            )
        if facts.dtype(x) == ops.BFLOAT16:
            raise Refused(Code.TYPE, "its 4-bit projections compute in bfloat16")
        sizes = attributes.get_int("K", 0), attributes.get_int("N", 0)
        matrix = _read(facts, node, [codes, scales, optional(node, 3)], *sizes, 0)
        return Product(dataclasses.replace(matrix, accuracy_level=level), bias=optional(node, 5))

    @classmethod
    def read_lookup(cls, facts: Facts, node: ir.Node) -> Lookup | None:
        codes, indices, scales = operands(node, 3)
        sizes, attributes = facts.shape(codes) or (), node.attributes
        if facts.dtype(codes) != _BYTE or len(sizes) != 2:
            return None
        if (
            attributes.get_int("gather_axis", 0) % 2
            or not attributes.get_int("quantize_axis", 1) % 2
        ):
            return None
        depth, width = 2 * (sizes[1] or 0), sizes[0] or 0
        matrix = _read(facts, node, [codes, scales, optional(node, 3)], depth, width, 128)
        # Versions of ONNX Runtime differ on where an odd number of zero points ends.
        if depth % (matrix.block_size * (2 if matrix.zero_points else 1)):
            return None
        return Lookup(matrix, indices)

    @property
    def stored(self) -> Sequence[Weight]:
        return [self.codes, self.scales, *filter(None, [self.zero_points])]

    @property
    def floats(self) -> Weight:
        return self.scales

    @property
    def suffix(self) -> str:
        return "Q4Z" if self.zero_points else "Q4"

    @property
    def attributes(self) -> Mapping[str, int]:
        return {"block_size": self.block_size, "accuracy_level": self.accuracy_level}

    @property
    def quantizes_rows(self) -> bool:
        return self.accuracy_level == ops.INTEGER_ACCURACY_LEVEL

    def describe(self, float_types: str) -> str:
        return f"4-bit, {float_types} scales"

    def pack(self, dtype: ir.DataType) -> dict[str, ir.TensorProtocol]:
        blocks = -(-self.depth // self.block_size)
        parts = {
            "weights": self._panels(self._words, _BYTE, blocks * self.block_size // DEPTH_STEP, 4),
            "scales": self._panels(partial(self._by_depth, self.scales), dtype, blocks),
        }
        if self.zero_points:
            read = partial(self._by_depth, self.zero_points)
            parts["zero_points"] = self._panels(read, _BYTE, -(-blocks // 2))
        return parts

    def _by_depth(self, weight: Weight) -> Array:
        """MatMulNBits keeps each column's weights, scales and zero points together."""
        return weight.read().reshape(self.stored_width, -1).T

    def _words(self) -> Array:
        return self._by_depth(self.codes).reshape(-1, 4, self.stored_width).swapaxes(1, 2)

    def multiply(self, op: Body, x: ir.Value, parts: Sequence[ir.Value], index: int) -> ir.Value:
        width = op.entry(op.parameter(f"shape_{index}"), 1)
        codes, scales, *zero_points = _unpack(op, parts, op.integers([0]), width)
        blocks = op.Reshape(codes, op.Concat(op.Shape(scales), op.integers([-1]), axis=0))
        return op.MatMulNBits(
            x,
            blocks,
            scales,
            *zero_points,
            domain=ops.MICROSOFT,
            K=Reference(f"depth_{index}"),
            N=Reference(f"width_{index}"),
            bits=4,
            block_size=Reference("block_size"),
            accuracy_level=Reference("accuracy_level"),
        )

    def look_up(self, op: Body, indices: ir.Value, parts: Sequence[ir.Value]) -> ir.Value:
        # This op wants static shapes, so the bounds are constants. No row is longer than the depth.
        bounds = op.integers([0, 0]), op.parameter("shape_0"), op.integers([1, 0])
        codes, *rest = _unpack(op, parts, *bounds)
        return op.GatherBlockQuantized(
            codes, indices, *rest, domain=ops.MICROSOFT, block_size=Reference("block_size")
        )


def _unpack(op: Body, parts: Sequence[ir.Value], *bounds: ir.Value) -> list[ir.Value]:
    """`bounds` are those of a Slice that drops the padding's columns."""
    unpacked = []
    for padded in (by_column(op, parts[0], 3), *(by_column(op, part) for part in parts[1:])):
        unpacked.append(op.Slice(padded, *bounds))
    # ONNX Runtime 1.20 gives NaN for float16 scales that are not constants.
    unpacked[1] = op.widen(unpacked[1])
    return unpacked


def _read(
    facts: Facts,
    node: ir.Node,
    tensors: Sequence[ir.Value | None],
    depth: int,
    width: int,
    default_block_size: int,
) -> FourBit:
    bits = node.attributes.get_int("bits", 4)
    block_size = node.attributes.get_int("block_size", default_block_size)
    if bits != 4:
        raise Refused(Code.FORMAT, f"its weights have {bits} bits, not 4")
    if block_size not in _BLOCK_SIZES:
        raise Refused(
            Code.FORMAT, f"its quantization blocks hold {block_size} weights, not 32, 64 or 128"
        )
    weights = [read_weight(facts, value) for value in tensors if value]
    if any(weight.dtype != _BYTE for weight in weights[2:]):
        raise Refused(Code.FORMAT, "its zero points are not packed integers")
    blocks = -(-depth // block_size)
    counts = [blocks * block_size // 2, blocks, -(-blocks // 2)]
    for index, (weight, count) in enumerate(zip(weights, counts, strict=False)):
        if min(depth, width) < 1 or weight.size != width * count:
            raise Refused(
                Code.MALFORMED,
                f"the tensors of {node.op_type} '{node.name}' do not have the sizes it states",
            )
        if not weight.transposed:  # then its shape means nothing, and its readers differ in it
            weights[index] = dataclasses.replace(weight, stored_shape=(width, count))
    zero_points = weights[2] if len(weights) > 2 else None
    return FourBit(depth, width, range(width), weights[0], weights[1], zero_points, block_size)
