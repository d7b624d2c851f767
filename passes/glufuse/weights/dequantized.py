"""Integer weights that pass through a DequantizeLinear.

Signed codes and their zero points are stored plus 8 or 128, which makes them unsigned.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.body import Body, Reference
from glufuse.graph.editing import op_name
from glufuse.graph.facts import DEQUANTIZERS, QUANTIZERS, Facts, operands, optional
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.shapes.known import Array
from glufuse.weights import stock_accuracy
from glufuse.weights.codes import BLOCK_SIZES, BYTE, Codes, by_columns, require_block_size
from glufuse.weights.matrix import Product
from glufuse.weights.products import FLOAT_PRODUCTS, read_float_product
from glufuse.weights.stored import Weight, read_weight

_SIGNED = (ir.DataType.INT4, ir.DataType.INT8)
_CODE_TYPES = (*_SIGNED, ir.DataType.UINT4, BYTE)
_FIRST_OPSET_WITH_AXIS = 13
FIRST_OPSET_WITH_BLOCKS = 21
# ONNX Runtime moves a QuantizeLinear and DequantizeLinear pair across these ops.
_LAYOUT_OPS = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_MAX_STEPS = 8


@dataclass(frozen=True)
class Dequantized(Codes):
    """Its codes are read as [K, N]. Its scales and zero points broadcast to [blocks, N]."""

    FORMAT = "DQ"
    PRODUCTS = FLOAT_PRODUCTS

    is_in_subgraph: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def read_product(cls, facts: Facts, node: ir.Node) -> Product | None:
        dequantizer, _ = find_dequantizer(facts, operands(node, 2)[1])
        product = read_float_product(facts, node, _read) if dequantizer else None
        if dequantizer is None or product is None:
            return None
        if _has_quantized_activations(facts, node):
            raise Refused(Code.QUANTIZER, "its activations are quantized too")
        assert isinstance(product.matrix, Dequantized)
        level = stock_accuracy.level(facts, dequantizer, node)
        nested = node.graph is not facts.main_graph
        matrix = dataclasses.replace(product.matrix, accuracy_level=level, is_in_subgraph=nested)
        return product._replace(matrix=matrix)

    @property
    def stored(self) -> Sequence[Weight]:
        """Lists only the codes. Exporters share equal scales and zero points, which are small."""
        return [self.codes]

    @property
    def arithmetic(self) -> Mapping[str, int]:
        return {**super().arithmetic, "block_size": self.block_size}

    def attributes(self, index: int) -> Mapping[str, int | Array]:
        blocks = [self.blocks, self.N]
        return {
            **super().attributes(index),
            f"axis_{index}": 0 if self.block_size else 1,
            f"blocks_{index}": np.array(blocks, np.int64),
            f"scales_shape_{index}": np.array(blocks if self.block_size else blocks[1:], np.int64),
            f"shifts_{index}": np.array([4, 0] if self.bits == 4 else [0], np.int64),
        }

    def _bytes(self, integers: Array, count: int) -> Array:
        """Pads [n, column] integers to n = `count`, and packs them as unsigned [column, byte]."""
        flip = 1 << (self.bits - 1) if self.codes.dtype in _SIGNED else 0
        padded = np.zeros((count, self.stored_N), np.uint8)
        padded[: len(integers)] = integers.view(np.uint8)
        padded &= (1 << self.bits) - 1
        padded ^= flip
        return (padded if self.bits == 8 else padded[0::2] | padded[1::2] << 4).T

    def _for_each_block(self, weight: Weight) -> Array:
        values = weight.read().reshape(self.blocks, -1)
        return np.broadcast_to(values, (self.blocks, self.stored_N))

    def _code_bytes(self) -> Array:
        return self._bytes(self.codes.read(), self.padded_K)

    def _block_scales(self) -> Array:
        return self._for_each_block(self.scales)

    def _zero_point_part(self) -> ir.TensorProtocol:
        def read() -> Array:
            zeros = self._for_each_block(self.zero_points) if self.zero_points else absent
            return self._bytes(zeros, self.zero_point_bytes * 8 // self.bits).T

        absent = np.zeros((1, 1), np.uint8)
        return self._panels(read, BYTE, [self.zero_point_bytes])

    def multiply(self, op: Body, x: ir.Value, parts: Sequence[ir.Value], index: int) -> ir.Value:
        shifts = op.Cast(op.parameter(f"shifts_{index}"), to=int(BYTE))

        def one_code_per_byte(packed: ir.Value) -> ir.Value:
            high = op.BitShift(op.Reshape(packed, op.integers([0, 0, 1])), shifts, direction="LEFT")
            return op.Flatten(op.BitShift(high, op.entry(shifts, 0), direction="RIGHT"), axis=1)

        def trimmed(columns: ir.Value, ends: str) -> ir.Value:
            padded = op.Transpose(columns, perm=[1, 0])
            return op.Slice(padded, op.integers([0, 0]), op.parameter(f"{ends}_{index}"))

        codes, scales, zero_points = by_columns(op, parts)
        inputs = [trimmed(one_code_per_byte(codes), "shape")]
        for part in (op.widen(scales), one_code_per_byte(zero_points)):
            inputs.append(
                op.Reshape(trimmed(part, "blocks"), op.parameter(f"scales_shape_{index}"))
            )
        attributes = {"axis": Reference(f"axis_{index}")}
        if op.opset >= FIRST_OPSET_WITH_BLOCKS:
            attributes["block_size"] = Reference(f"block_size_{index}")
        matrix = op.DequantizeLinear(*inputs, **attributes)
        # A Max of one input is a copy. Between the DequantizeLinear and the MatMul, it keeps ONNX
        # Runtime from rewriting them to quantize the rows. In a subgraph that rewrite would also
        # fail, because our tensors are in the outer graph.
        if self.row_group is None or self.is_in_subgraph:
            matrix = op.Max(matrix)
        return op.MatMul(x, matrix)


def find_dequantizer(facts: Facts, value: ir.Value) -> tuple[ir.Node | None, bool]:
    """Returns the DequantizeLinear behind a value, or None, and whether it is then transposed."""
    transposed = False
    for _ in range(_MAX_STEPS):
        node = facts.through_casts(value).producer()
        if node is None or op_name(node) in DEQUANTIZERS:
            return node, transposed
        order = tuple(node.attributes.get_ints("perm", (1, 0)))
        if op_name(node) == "Transpose" and sorted(order) == [0, 1]:
            transposed ^= order == (1, 0)
        elif op_name(node) != "Max" or len(node.inputs) != 1:
            break
        value = optional(node, 0) or value
    return None, False


def _has_quantized_activations(facts: Facts, product: ir.Node) -> bool:
    node: ir.Node | None = product
    for _ in range(_MAX_STEPS):
        source = optional(node, 0) if node else None
        node = facts.through_casts(source).producer() if source else None
        if op_name(node) not in _LAYOUT_OPS:
            break
    readers = map(op_name, facts.readers(product.outputs[0]))
    return op_name(node) in DEQUANTIZERS or any(name in QUANTIZERS for name in readers)


def _read(facts: Facts, value: ir.Value, product_transposes: bool) -> Dequantized:
    node, transposed = find_dequantizer(facts, value)
    assert node is not None
    tensors = filter(None, [*operands(node, 2), optional(node, 2)])
    codes, *scaling = (read_weight(facts, tensor) for tensor in tensors)
    _require_types(facts, node, codes, scaling)
    if len(codes.shape) != 2 or not codes.size:
        raise Refused(Code.SHAPE, f"the weight '{codes.source.name}' is not a matrix")
    K_axis = int(transposed != product_transposes)
    K, N = codes.shape[K_axis], codes.shape[1 - K_axis]
    block_size = node.attributes.get_int("block_size", 0)
    axis = node.attributes.get_int("axis", 1)
    shapes: list[tuple[int, ...]]
    if block_size > 0:
        blocks = -(-K // block_size)
        fits = axis in (K_axis, K_axis - 2)
        shapes = [(N, blocks) if K_axis else (blocks, N)]
    else:
        fits = axis in (1 - K_axis, -1 - K_axis) or scaling[0].size == 1
        shapes = [(), (1,), (N,)]
    if not fits:
        raise Refused(Code.FORMAT, "one of its scales spans several columns")
    if block_size < 0 or any(w.shape not in shapes or w.size != scaling[0].size for w in scaling):
        raise Refused(Code.MALFORMED, f"the tensors of '{node.name}' do not fit together")
    if block_size >= K and block_size not in BLOCK_SIZES:
        block_size = 0
    if block_size:
        require_block_size(block_size)
    if K_axis:
        codes, *scaling = (weight.transpose() for weight in (codes, *scaling))
    zero_points = scaling[1] if len(scaling) > 1 else None
    bits = codes.dtype.bitwidth
    return Dequantized(K, N, range(N), codes, scaling[0], zero_points, bits, block_size)


def _require_types(facts: Facts, node: ir.Node, codes: Weight, scaling: Sequence[Weight]) -> None:
    if codes.dtype not in _CODE_TYPES or any(w.dtype != codes.dtype for w in scaling[1:]):
        raise Refused(
            Code.FORMAT, f"its weights are {ops.type_name(codes.dtype)}, not 4- or 8-bit integers"
        )
    dtype = scaling[0].dtype
    if dtype not in (ops.FLOAT32, ops.FLOAT16) or facts.dtype(node.outputs[0]) != dtype:
        raise Refused(Code.TYPE, "its weights are not dequantized to float32 or float16")
    if facts.opsets[""] < _FIRST_OPSET_WITH_AXIS:
        raise Refused(Code.FORMAT, f"dequantized weights need opset {_FIRST_OPSET_WITH_AXIS}")
