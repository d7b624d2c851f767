"""How a gated MLP is blocked. plugin/ops/mlp_block.cc lays out its scratch by the same sums."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from glufuse.errors import GlufuseError

PANEL = 32  # columns of weights that are stored together
DEPTH_STEP = 8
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


def block_sizes(shape: Sequence[int]) -> tuple[int, int, int, int]:
    if len(shape) != 4:
        raise GlufuseError(f"an MLP's shape is [rows, input, hidden, output], not {list(shape)}")
    return shape[0], shape[1], shape[2], shape[3]


def _pieces(size: int, piece: int) -> int:
    return -(-size // piece)


def most_workspace(rows: int | None, hidden: int) -> int:
    pairs = min(_MOST_PAIRS, _pieces(hidden, PANEL))
    return _DECODED_BYTES + pairs * min(rows or _MOST_ROWS, _MOST_ROWS) * _PAIR_ROW_BYTES


def block(
    rows: int | None, inputs: int, hidden: int, outputs: int, budget: int, integer: bool
) -> Blocking:
    """Spend the budget on rows first, since each block of rows reads all the weights."""
    budget = min(budget, most_workspace(rows, hidden))
    row_block = min(rows or _MOST_ROWS, _MOST_ROWS, budget // _PAIR_ROW_BYTES)
    pair_bytes = row_block * _PAIR_ROW_BYTES
    decoded = _DECODED_BYTES if budget >= pair_bytes + _DECODED_BYTES else 0
    pairs = min(_MOST_PAIRS, (budget - decoded) // pair_bytes) if decoded else 1
    tiles = _pieces(hidden, pairs * _HIDDEN_PER_PAIR)
    tile = _pieces(hidden, tiles * CHUNK) * CHUNK
    chunks = _pieces(inputs, CHUNK) + tile // CHUNK
    shared_row = chunks * (_INT8_CHUNK_BYTES if integer else _FLOAT_CHUNK_BYTES)
    shared_row += _pieces(outputs, PANEL) * PANEL * 4 if tile < hidden else 0
    return Blocking(tile, row_block, decoded + pairs * pair_bytes, row_block * shared_row)
