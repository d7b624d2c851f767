"""MatMulNBits's weights. Packing only moves their bytes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir

from glufuse import library
from glufuse.graph import ops
from glufuse.graph.body import Body, Reference
from glufuse.graph.facts import Facts, operands, optional
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.shapes.known import Array
from glufuse.weights.codes import BYTE, Codes, by_columns, require_block_size
from glufuse.weights.matrix import Lookup, Product
from glufuse.weights.stored import Weight, read_weight

FLOAT_ZERO_POINTS = "QF"  # the name of that format


@dataclass(frozen=True)
class NBits(Codes):
    PRODUCTS = ("com.microsoft.MatMulNBits",)
    LOOKUPS = ("com.microsoft.GatherBlockQuantized",)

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
            raise Refused(Code.TYPE, "its quantized projections compute in bfloat16")
        sizes = attributes.get_int("K", 0), attributes.get_int("N", 0)
        matrix = _read(facts, node, [codes, scales, optional(node, 3)], *sizes, 0)
        return Product(matrix.at_level(level), bias=optional(node, 5))

    @classmethod
    def read_lookup(cls, facts: Facts, node: ir.Node) -> Lookup | None:
        codes, indices, scales = operands(node, 3)
        sizes, attributes = facts.shape(codes) or (), node.attributes
        if facts.dtype(codes) != BYTE or len(sizes) != 2:
            return None
        if (
            attributes.get_int("gather_axis", 0) % 2
            or not attributes.get_int("quantize_axis", 1) % 2
        ):
            return None
        K, N = 8 * (sizes[1] or 0) // _bits(node), sizes[0] or 0
        matrix = _read(facts, node, [codes, scales, optional(node, 3)], K, N, 128)
        if K % matrix.block_size or matrix.has_float_zero_points:
            return None
        ends_in_half_a_byte = matrix.zero_points and matrix.blocks * matrix.bits % 8
        if ends_in_half_a_byte and not library.pads_gathered_zero_points():
            return None
        return Lookup(matrix, indices)

    @property
    def stored(self) -> Sequence[Weight]:
        return [self.codes, self.scales, *filter(None, [self.zero_points])]

    @property
    def has_float_zero_points(self) -> bool:
        return self.zero_points is not None and self.zero_points.dtype != BYTE

    @property
    def format_name(self) -> str:
        if self.has_float_zero_points:
            return FLOAT_ZERO_POINTS
        return "QZ" if self.zero_points else "Q"

    def at_level(self, level: int) -> Codes:
        """With float zero points, ONNX Runtime never quantizes the rows to 8 bits."""
        return super().at_level(0 if self.has_float_zero_points else level)

    def _columns_last(self, weight: Weight) -> Array:
        """Returns a tensor as [the rest, column]. MatMulNBits stores each column contiguously."""
        return weight.read().reshape(self.stored_N, -1).T

    def _code_bytes(self) -> Array:
        return self._columns_last(self.codes).T

    def _block_scales(self) -> Array:
        return self._columns_last(self.scales)

    def _zero_point_part(self) -> ir.TensorProtocol | None:
        if self.zero_points is None:
            return None
        read = partial(self._columns_last, self.zero_points)
        if self.has_float_zero_points:
            return self._panels(read, ops.FLOAT32, [self.blocks])
        return self._panels(read, BYTE, [self.zero_point_bytes])

    def multiply(self, op: Body, x: ir.Value, parts: Sequence[ir.Value], index: int) -> ir.Value:
        bounds = []
        if self.is_padded:
            bounds = [op.integers([0]), op.entry(op.parameter(f"shape_{index}"), 1)]
        codes, scales, *zero_points = _unpack(op, parts, *bounds)
        blocks = op.Reshape(codes, op.Concat(op.Shape(scales), op.integers([-1]), axis=0))
        return op.MatMulNBits(
            x,
            blocks,
            scales,
            *zero_points,
            domain=ops.MICROSOFT,
            K=Reference(f"K_{index}"),
            N=Reference(f"N_{index}"),
            **_references(index),
            accuracy_level=Reference("accuracy_level"),
        )

    def look_up(self, op: Body, indices: ir.Value, parts: Sequence[ir.Value]) -> ir.Value:
        # GatherBlockQuantized needs static shapes, so the Slice's bounds are constants. No row of
        # these tensors is longer than K, so the Slice drops only the padding columns.
        bounds = op.integers([0, 0]), op.parameter("shape_0"), op.integers([1, 0])
        codes, *rest = _unpack(op, parts, *bounds)
        return op.GatherBlockQuantized(
            codes, indices, *rest, domain=ops.MICROSOFT, **_references(0)
        )


def _references(index: int) -> dict[str, Any]:
    return {name: Reference(f"{name}_{index}") for name in ("bits", "block_size")}


def _unpack(op: Body, parts: Sequence[ir.Value], *bounds: ir.Value) -> list[ir.Value]:
    """Records the unpacking of `parts` into MatMulNBits's layout.

    `bounds` are the inputs of a Slice that drops the padding columns, if there are any.
    """
    unpacked = by_columns(op, parts)
    if bounds:
        unpacked = [op.Slice(padded, *bounds) for padded in unpacked]
    # ONNX Runtime 1.20 gives NaN for float16 scales that are not constants.
    if parts[1].dtype != ops.FLOAT32:
        unpacked[1] = op.widen(unpacked[1])
    return unpacked


def _bits(node: ir.Node) -> int:
    bits = node.attributes.get_int("bits", 4)
    if bits not in (4, 8):
        raise Refused(Code.FORMAT, f"its weights have {bits} bits, not 4 or 8")
    return bits


def _read(
    facts: Facts,
    node: ir.Node,
    tensors: Sequence[ir.Value | None],
    K: int,
    N: int,
    default_block_size: int,
) -> NBits:
    bits, block_size = _bits(node), node.attributes.get_int("block_size", default_block_size)
    require_block_size(block_size)
    weights = [read_weight(facts, value) for value in tensors if value]
    are_floats = any(weight.dtype != BYTE for weight in weights[2:])
    if are_floats and (bits != 4 or weights[2].dtype != weights[1].dtype):
        raise Refused(Code.FORMAT, "its zero points are of a type that ONNX Runtime does not take")
    blocks = -(-K // block_size)
    counts = [
        blocks * block_size * bits // 8,
        blocks,
        blocks if are_floats else -(-blocks * bits // 8),
    ]
    for index, (weight, count) in enumerate(zip(weights, counts, strict=False)):
        if min(K, N) < 1 or weight.size != N * count:
            raise Refused(
                Code.MALFORMED,
                f"the tensors of {node.op_type} '{node.name}' do not have the sizes it states",
            )
        # The shape of an untransposed tensor carries no meaning, and its readers may disagree on
        # it, so it is given one standard shape.
        if not weight.transposed:
            weights[index] = dataclasses.replace(weight, stored_shape=(N, count))
    zero_points = weights[2] if len(weights) > 2 else None
    return NBits(K, N, range(N), weights[0], weights[1], zero_points, bits, block_size)
