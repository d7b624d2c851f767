"""Workspace bounds for a whole tensor, in bytes. docs/workspace.md has the formulas and credits.

Python's integers do not overflow, so they are exact for any size.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

from glufuse import ops
from glufuse.errors import GlufuseError
from glufuse.tiling import attention, conv, gemm

ALIGNMENT = 32
LEAST_BUFFER = 256
SCAN_ROWS = 16

_FLOAT_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2}
_LIVE_16_BIT_BUFFERS = {"SwiGLU": 6, "ReGLU": 6, "GeGLU": 4}


class Bounds(NamedTuple):
    """Below `min` the op cannot run; above `max` more is of no use."""

    min: int
    max: int


class LiveBuffers(NamedTuple):
    """Scratch is `live_nodes` buffers of the input's size, plus `extra` bytes."""

    live_nodes: int
    extra: int


def element_size(op: str, dtype: str) -> int:
    if op not in ops.KINDS:
        raise GlufuseError(f"unknown op '{op}': the ops are {', '.join(ops.KINDS)}")
    sizes = {"ReduceXorSum": {"int16": 2}, conv.KIND: {"float32": 4}}.get(op, _FLOAT_SIZES)
    if dtype not in sizes:
        raise GlufuseError(f"{op} takes {' or '.join(sizes)}, not {dtype}")
    return sizes[dtype]


def live_buffers(
    op: str, dtype: str, *, last_axis: bool = True, reuse_source: bool = False
) -> LiveBuffers:
    """How `workspace_bounds(...).max` grows with the input."""
    size = element_size(op, dtype)
    if op in (*gemm.KINDS, attention.KIND, conv.KIND):
        raise GlufuseError(f"the workspace of {op} does not grow with its input")
    if op == "ReduceXorSum":
        return LiveBuffers(2 if reuse_source else 3, 0)
    if op == "CumSum" and last_axis:
        return LiveBuffers(3 if size == 2 else 2, 0)
    if op == "CumSum":
        return LiveBuffers(2 if size == 2 else 0, 0)
    if size == 2:
        return LiveBuffers(_LIVE_16_BIT_BUFFERS.get(op, 0), 0)
    return LiveBuffers(0, LEAST_BUFFER if op == "ReGLU" else 0)


def workspace_bounds(
    op: str,
    shape: Sequence[int],
    dtype: str,
    *,
    last_axis: bool = True,
    reuse_source: bool = False,
    winograd: bool = False,
) -> Bounds:
    """The bounds of `op` on a tensor, or for ops with products on a shape as `plan` takes it."""
    size = element_size(op, dtype)
    if not all(isinstance(extent, numbers.Integral) for extent in shape):
        raise GlufuseError(f"shape {list(shape)} has a dynamic dimension; bounds need sizes")
    sizes = [int(extent) for extent in shape]
    if any(extent < 1 for extent in sizes):
        raise GlufuseError(f"shape {sizes} is empty or dynamic; every size must be at least 1")
    if op in gemm.KINDS:
        gemm.require_rank(op, sizes)
        return Bounds(gemm.LEAST_WORKSPACE, gemm.most_workspace(sizes[0], sizes[2]))
    if op == attention.KIND:
        tiles, depths = (attention.STEP, attention.MOST_QUERIES), attention.depths_of(sizes)
        return Bounds(*(attention.workspace(queries, *depths) for queries in tiles))
    if op == conv.KIND:
        return Bounds(*conv.bounds(conv.depth_of(sizes), winograd=winograd))
    buffers, extra = live_buffers(op, dtype, last_axis=last_axis, reuse_source=reuse_source)
    if op == "CumSum":
        return _scan_bounds(sizes, size, buffers * size, last_axis)
    most = buffers * max(math.prod(sizes) * size, LEAST_BUFFER) + extra
    if op != "ReduceXorSum":
        return Bounds(buffers * LEAST_BUFFER + extra, most)
    if not sizes:
        raise GlufuseError("ReduceXorSum needs a shape of rank 1 or more")
    return Bounds(most, most)


def _scan_bounds(shape: list[int], size: int, per_element: int, last_axis: bool) -> Bounds:
    if len(shape) != 2:
        raise GlufuseError(f"CumSum's bounds need a shape [outer, inner], not {shape}")
    outer, inner = shape
    if inner * size % ALIGNMENT:
        raise GlufuseError(
            f"CumSum's bounds need rows of a multiple of {ALIGNMENT} bytes, not {inner * size}"
        )
    row = inner * per_element
    if last_axis:
        return Bounds(SCAN_ROWS * row, -(-outer // SCAN_ROWS) * SCAN_ROWS * row)
    return Bounds(outer * row, outer * row)
