"""A stored tensor, as the node that reads it sees it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from glufuse.files.strips import has_strips, slicer, strip_of
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import CASTS, Facts, operands
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.shapes.constants import stored_tensor
from glufuse.graph.shapes.known import Array
from glufuse.weights.layout import PANEL, round_up

# These ops may lie between a stored tensor and the node that reads it as a weight.
WEIGHT_STEPS = (*CASTS, "Reshape", "Transpose")
_MAX_STEPS = 16
# Scanning in pieces keeps the temporaries in the cache, and stops at the first inexact piece.
_PIECE_SIZE = 1 << 16
# A strip is a range of columns with about this many weights. It has enough columns that each row's
# part is worth a separate read from the file.
_STRIP_WEIGHTS, _MIN_STRIP_COLUMNS = 1 << 21, 4096
_FIRST_BFLOAT16_OPSET = 13


@dataclass(frozen=True)
class Weight:
    """A stored tensor that is cast, then reshaped to `stored_shape`, then perhaps transposed."""

    source: ir.Value
    tensor: ir.TensorProtocol = field(compare=False)
    stored_shape: tuple[int, ...]
    transposed: bool = False
    casts: tuple[ir.DataType, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored_shape[::-1] if self.transposed else self.stored_shape

    @property
    def size(self) -> int:
        return math.prod(self.stored_shape)

    @property
    def dtype(self) -> ir.DataType:
        return (self.tensor.dtype, *self.casts)[-1]

    def transpose(self) -> Weight:
        return dataclasses.replace(self, transposed=not self.transposed)

    def read(self) -> Array:
        array = self.tensor.numpy()
        for dtype in self.casts:
            array = array.astype(dtype.numpy(), copy=False)
        array = array.reshape(self.stored_shape)
        return array.T if self.transposed else array

    def strips(self) -> list[Weight]:
        """Splits the matrix from left to right into strips of whole panels.

        It stays in one piece unless its file lets columns be read separately. Strips of equal width
        compare equal, so they must not be used as keys.
        """
        if not has_strips(self.tensor) or self.stored_shape != tuple(self.tensor.shape.numpy()):
            return [self]
        K, N = self.shape
        step = round_up(max(_STRIP_WEIGHTS // max(K, 1), _MIN_STRIP_COLUMNS), PANEL)
        if step >= N:
            return [self]
        strips = []
        for start in range(0, N, step):
            tensor = strip_of(self.tensor, 0 if self.transposed else 1, range(N)[start:][:step])
            strips.append(
                dataclasses.replace(self, tensor=tensor, stored_shape=tuple(tensor.shape.numpy()))
            )
        return strips

    def unstacked(self) -> list[Weight]:
        """Splits it along its first axis. The parts compare equal, so they must not be keys."""
        count, *rest = self.stored_shape
        is_plain = self.stored_shape == tuple(self.tensor.shape.numpy())
        part = slicer(self.tensor if is_plain else ir.tensor(self.read()))
        weights = []
        for index in range(count):
            tensor = part(range(index, index + 1))
            weights.append(dataclasses.replace(self, tensor=tensor, stored_shape=tuple(rest)))
        return weights

    def pieces(self) -> Iterator[Array]:
        """Yields all the values as small flat arrays, in no particular order."""
        for strip in self.unstacked() if len(self.shape) == 3 else self.strips():
            flat = strip.read().ravel("K")
            for start in range(0, flat.size, _PIECE_SIZE):
                yield flat[start : start + _PIECE_SIZE]


def read_weight(facts: Facts, value: ir.Value, role: str = "weight") -> Weight:
    transposed, shape = False, None
    casts: list[ir.DataType] = []
    for _ in range(_MAX_STEPS):
        value = facts.through_casts(value)
        subject = f"the {role} '{value.name}'"
        if (tensor := stored_tensor(value)) is not None:
            shape = tuple(tensor.shape.numpy()) if shape is None else shape
            if math.prod(shape) != tensor.size:
                raise Refused(Code.MALFORMED, f"{subject} is reshaped to another size")
            return Weight(value, tensor, shape, transposed, tuple(reversed(casts)))
        node = value.producer()
        if node is None and value.is_initializer():
            raise Refused(
                Code.NOT_CONSTANT, f"{subject} is an input too, so a caller can override it"
            )
        if node is None or op_name(node) not in WEIGHT_STEPS:
            raise Refused(Code.NOT_CONSTANT, f"{subject} is not a stored constant")
        if node.op_type == "Transpose":
            order = tuple(node.attributes.get_ints("perm", (1, 0)))
            if order not in ((0, 1), (1, 0)) or shape is not None:
                raise Refused(Code.SHAPE, f"{subject} is not a matrix")
            transposed ^= order == (1, 0)
        elif node.op_type == "Reshape":
            sizes = facts.shape(value)
            if sizes is None or None in sizes:
                raise Refused(Code.NOT_CONSTANT, f"{subject} is not a stored constant")
            shape = tuple(size or 0 for size in sizes) if shape is None else shape
        elif node.op_type != "Identity":
            dtype = facts.dtype(value)
            if dtype is None or dtype not in ops.FLOAT_TYPES:
                raise Refused(Code.TYPE, f"{subject} is cast to a type without a kernel")
            casts.append(dtype)
        value = operands(node, 1)[0]
    raise Refused(Code.NOT_CONSTANT, f"the {role} is cast or transposed too many times")


def narrow_types(opset: int) -> list[ir.DataType]:
    return [ops.BFLOAT16, ops.FLOAT16] if opset >= _FIRST_BFLOAT16_OPSET else [ops.FLOAT16]


def narrowest_type(weight: Weight, opset: int) -> ir.DataType:
    """Returns a 16-bit type that holds every value exactly, or else float32."""
    candidates = narrow_types(opset)
    if weight.dtype in candidates:
        return weight.dtype
    for dtype in candidates:
        if all(_holds(dtype, piece) for piece in weight.pieces()):
            return dtype
    return ops.FLOAT32


def _holds(dtype: ir.DataType, piece: Array) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        return piece.astype(dtype.numpy()).astype(piece.dtype).tobytes() == piece.tobytes()


def why_not_roundable(weight: Weight, dtype: ir.DataType, opset: int) -> str | None:
    if dtype not in narrow_types(opset):
        return f"bfloat16 weights need opset {_FIRST_BFLOAT16_OPSET}, not {opset}"
    for piece in weight.pieces():
        largest = np.abs(piece[np.isfinite(piece)]).max(initial=0, keepdims=True)
        with np.errstate(over="ignore"):
            if np.isinf(largest.astype(dtype.numpy())).any():
                return f"a weight of {float(largest[0]):g} does not fit {ops.type_name(dtype)}"
    return None
