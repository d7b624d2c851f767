"""A block's weights in the layout of docs/ops.md. The bodies in bodies.py undo it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from glufuse import ops
from glufuse.errors import GlufuseError
from glufuse.match.sites import Block, Projection, Weight
from glufuse.shapes.known import Array
from glufuse.tiling.mlp import DEPTH_STEP, PANEL

_FIRST_BFLOAT16_OPSET = 13
# Scanning in pieces bounds the temporaries, and stops at the first inexact piece.
_PIECE = 1 << 20


@dataclass(frozen=True)
class PackedBlock:
    suffix: str  # of the op's name
    description: str
    # By role, in the order of the node's inputs. Each is packed anew whenever it is read, so that
    # memory holds one block at a time.
    tensors: dict[str, ir.TensorProtocol]
    rounded: dict[ir.Value, ir.DataType]  # the weights that lose bits, and to which type


def pack(block: Block, opset: int, round_to: ir.DataType | None) -> PackedBlock:
    matrices = {"gate_value": (block.gate, block.value), "down": (block.down,)}
    quantization = block.down.quantization
    allowed = [ops.BFLOAT16, ops.FLOAT16] if opset >= _FIRST_BFLOAT16_OPSET else [ops.FLOAT16]
    exact = {role: _exact_types(parts, allowed) for role, parts in matrices.items()}
    # One node never mixes the two 16-bit types.
    narrow = max(allowed, key=lambda dtype: sum(dtype in found for found in exact.values()))
    types = {role: narrow if narrow in exact[role] else ops.FLOAT32 for role in matrices}
    rounded: dict[ir.Value, ir.DataType] = {}
    if round_to and not quantization and ops.FLOAT32 in types.values():
        if round_to not in allowed:
            raise GlufuseError(f"bfloat16 weights need opset {_FIRST_BFLOAT16_OPSET}, not {opset}")
        lossy = [p for role in matrices if round_to not in exact[role] for p in matrices[role]]
        _require_range(lossy, round_to)
        rounded = {projection.weight.source: round_to for projection in lossy}
        types = dict.fromkeys(matrices, round_to)
    tensors = {
        f"{role}_{name}": tensor
        for role, parts in matrices.items()
        for name, tensor in _pack_matrix(parts, types[role])
    }
    suffix = "" if not quantization else "Q4Z" if quantization.zero_points else "Q4"
    suffix += "" if set(types.values()) == {ops.FLOAT32} else "Half"
    stored = " and ".join(dict.fromkeys(map(ops.type_name, types.values())))
    if quantization:
        stored = f"4-bit, {stored} scales"
    return PackedBlock(suffix, f"{stored}, rounded" if rounded else stored, tensors, rounded)


def _floats(projection: Projection) -> Weight:
    return projection.quantization.scales if projection.quantization else projection.weight


def _pieces(projections: Iterable[Projection]) -> Iterator[Array]:
    for weight in dict.fromkeys(map(_floats, projections)):
        flat = weight.read().ravel("K")
        yield from (flat[start : start + _PIECE] for start in range(0, flat.size, _PIECE))


def _exact_types(projections: Sequence[Projection], allowed: list[ir.DataType]) -> set[ir.DataType]:
    """The 16-bit types that hold every value of these weights."""
    own = {(weight.casts or (weight.tensor.dtype,))[-1] for weight in map(_floats, projections)}
    if len(own) == 1 and own <= set(allowed):
        return own
    exact = set(allowed)
    for piece in _pieces(projections):
        with np.errstate(over="ignore", invalid="ignore"):
            exact = {
                dtype
                for dtype in exact
                if piece.astype(dtype.numpy()).astype(piece.dtype).tobytes() == piece.tobytes()
            }
        if not exact:
            break
    return exact


def _require_range(projections: Sequence[Projection], dtype: ir.DataType) -> None:
    for piece in _pieces(projections):
        largest = np.abs(piece[np.isfinite(piece)]).max(initial=0, keepdims=True)
        with np.errstate(over="ignore"):
            if np.isinf(largest.astype(dtype.numpy())).any():
                raise GlufuseError(
                    f"a weight of {float(largest[0]):g} does not fit {ops.type_name(dtype)}"
                )


Columns = Callable[[Projection], Array]  # gives [depth, column, ...]


def _pack_matrix(
    projections: Sequence[Projection], dtype: ir.DataType
) -> Iterator[tuple[str, ir.TensorProtocol]]:
    tensor = partial(_panels, projections)
    depth, quantization = projections[0].depth, projections[0].quantization
    if quantization is None:
        yield "weights", tensor(_dense, dtype, -(-depth // DEPTH_STEP) * DEPTH_STEP)
    else:
        blocks, byte = -(-depth // quantization.block_size), ir.DataType.UINT8
        yield "weights", tensor(_words, byte, blocks * quantization.block_size // DEPTH_STEP, (4,))
        yield "scales", tensor(partial(_by_column, 1), dtype, blocks)
        if quantization.zero_points:
            yield "zero_points", tensor(partial(_by_column, 2), byte, -(-blocks // 2))
    yield "biases", tensor(lambda projection: projection.bias[None], ops.FLOAT32, None)


def _dense(projection: Projection) -> Array:
    return projection.weight.read()[:, projection.columns]


def _by_column(index: int, projection: Projection) -> Array:
    """MatMulNBits keeps each column's weights, scales and zero points together."""
    return projection.stored[index].read().reshape(projection.width, -1)[projection.columns].T


def _words(projection: Projection) -> Array:
    return _by_column(0, projection).reshape(-1, 4, projection.size).swapaxes(1, 2)


def _panels(
    projections: Sequence[Projection],
    columns_of: Columns,
    dtype: ir.DataType,
    depth: int | None,
    element: tuple[int, ...] = (),
) -> ir.TensorProtocol:
    """[panel, (gate or value), (depth), column, ...], padded with zeros."""
    count = -(-projections[0].size // PANEL)
    pair = [2] if len(projections) == 2 else []
    shape = [count, *pair, *([depth] if depth else []), PANEL, *element]

    def build() -> ir.TensorProtocol:
        packed = np.zeros((count, len(projections), depth or 1, PANEL, *element), dtype.numpy())
        for index, projection in enumerate(projections):
            matrix = columns_of(projection)
            for panel in range(count):
                part = matrix[:, panel * PANEL : (panel + 1) * PANEL]
                packed[panel, index, : part.shape[0], : part.shape[1]] = part
        return ir.Tensor(packed.reshape(shape), dtype)

    return ir.LazyTensor(build, dtype, ir.Shape(shape))
