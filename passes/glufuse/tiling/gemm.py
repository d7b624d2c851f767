"""The limits of Linear and the MLPs. Within them plugin/gemm/driver.cc chooses the blocking."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from glufuse.errors import GlufuseError

PANEL = 32  # columns of weights that are stored together
DEPTH_STEP = 8
MOST_WIDTH = 1 << 24  # and depth, that a kernel accepts
GROUP = 32  # values of a row that share a scale in 8 bits, unless the weights' blocks are smaller
CHUNK = 128  # depth that is multiplied at a time

_PAIR_ROW_BYTES = 2 * PANEL * 4  # one row's sums for a gate panel and a value panel
_DECODED_BYTES = CHUNK * PANEL * 4
_FLOAT_CHUNK_BYTES = CHUNK * 4
_INT8_CHUNK_BYTES = CHUNK + 4 * 8  # with a scale and a sum for each 32 values

LEAST_WORKSPACE = _PAIR_ROW_BYTES
# With fewer rows in a block, long inputs read the weights too often to keep up with ORT.
FAST_ROW_BLOCK = 96
_MOST_ROWS = 264
_MOST_PAIRS = 4
_HIDDEN_PER_PAIR = 1024


class Blocking(NamedTuple):
    hidden_tile: int
    row_block: int
    workspace_bytes: int
    shared_bytes: int


_AXES = {"MLP": ["rows", "input", "hidden", "output"], "Linear": ["rows", "input", "output"]}
KINDS = tuple(_AXES)


def require_rank(op: str, shape: Sequence[int | None]) -> None:
    if len(shape) != len(_AXES[op]):
        article = "an" if op == "MLP" else "a"
        axes = ", ".join(_AXES[op])
        raise GlufuseError(f"{article} {op}'s shape is [{axes}], not {list(shape)}")


def _pieces(size: int, piece: int) -> int:
    return -(-size // piece)


def round_up(size: int, step: int) -> int:
    return _pieces(size, step) * step


def most_workspace(rows: int | None, width: int) -> int:
    """`width` is that of the first product."""
    pairs = min(_MOST_PAIRS, _pieces(width, PANEL))
    return _DECODED_BYTES + pairs * min(rows or _MOST_ROWS, _MOST_ROWS) * _PAIR_ROW_BYTES


def block(rows: int | None, sizes: Sequence[int], budget: int, integer: bool) -> Blocking:
    """Spend the budget on rows first, since each block of rows reads all the weights.

    `sizes` are the input's and the output's, with the hidden layer's between if there is one.
    """
    inputs, width, *outputs = sizes
    budget = min(budget, most_workspace(rows, width))
    row_block = min(rows or _MOST_ROWS, _MOST_ROWS, budget // _PAIR_ROW_BYTES)
    pair_bytes = row_block * _PAIR_ROW_BYTES
    decoded = _DECODED_BYTES if budget >= pair_bytes + _DECODED_BYTES else 0
    pairs = min(_MOST_PAIRS, (budget - decoded) // pair_bytes) if decoded else 1
    chunk_bytes = _INT8_CHUNK_BYTES if integer else _FLOAT_CHUNK_BYTES
    shared_row, tile = _pieces(inputs, CHUNK) * chunk_bytes, 0
    if outputs:
        tiles = _pieces(width, pairs * _HIDDEN_PER_PAIR)
        tile = _pieces(width, tiles * CHUNK) * CHUNK
        shared_row += tile // CHUNK * chunk_bytes
        shared_row += round_up(outputs[0], PANEL) * 4 if tile < width else 0
    return Blocking(tile, row_block, decoded + pairs * pair_bytes, row_block * shared_row)
