"""Whether a node of projections keeps up with the nodes that it replaces.

A float product alone is no faster than ONNX Runtime's, so a node has to make up for its padding
and its own steps with the work that it takes over. Costs are in multiply-adds for one row, and are
fitted to benchmarks/sweep.py.
"""

from __future__ import annotations

from collections.abc import Sequence

from glufuse.weights.layout import CHUNK, K_STEP, PANEL, round_up
from glufuse.weights.matrix import Matrix

_STOCK_PANEL = 16
# For each column: our loops' setup and stores, and one of ONNX Runtime's elementwise passes.
_COLUMN, _PASS = 10, 8
_PARTIAL_PANEL = 1000  # whose stores are masked
_COPIED = 24  # for each value of a row that has to be padded, and so cannot be read in place
_ROUNDED = 30  # and of one that is rounded to 16 bits
_NODE = 25_000  # of starting one, whatever its rows
# With one row, the setup for each column is dearer.
_LONE_COLUMN = 64
_LONE_MARGIN = 1.2
# From this many weights on, ONNX Runtime's product leaves the L2 cache and slows to ours.
_LARGE = 1 << 19
_TINY = 1 << 12  # weights, whose product takes less time than starting a node
# From this depth on, reading a narrow panel's padding outweighs the rest of an MLP.
_DEEP = 2048
_SHALLOW = 16  # below this depth, a group of codes is mostly padding
_MARGIN = 1.03
# Fewer panels than this divide badly among threads, which a product of this many weights uses.
_FEW_PANELS, _THREADED = 4, 1 << 17


def why_slower(
    matrices: Sequence[Matrix],
    rows: int | None,
    passed_columns: int,
    other_nodes: int,
    model_weights: int,
) -> str | None:
    """`passed_columns` sums the elementwise passes that `other_nodes` make over each row."""
    first, weights = matrices[0], sum(matrix.K * matrix.N for matrix in matrices)
    if first.row_group:
        deciding = matrices[:1] if first.K >= _DEEP else matrices
        if all(matrix.N < _STOCK_PANEL for matrix in deciding):
            return "its output is too narrow to get faster"
        is_shallow = len(matrices) == 1 and first.K < _SHALLOW
        return "it is too shallow to get faster" if is_shallow else None
    if first.IS_APPROXIMATE and weights < _TINY:
        return "it is too small to gain from 16-bit integers"
    is_large = weights >= _LARGE
    if not is_large and len(matrices) == 1 and not other_nodes and first.COST >= 1:
        return "it is a small product with nothing around it to take in"
    if first.N < _FEW_PANELS * PANEL and first.K * first.N >= _THREADED:
        return "its output is too narrow to be shared among threads"
    stock = columns = 0.0
    ours: float = _COPIED * first.K if first.K % K_STEP else 0
    for matrix in matrices:
        width = round_up(matrix.N, PANEL)
        cost = min(matrix.COST, 1) if is_large else matrix.COST
        ours += _ROUNDED * round_up(matrix.K, CHUNK) * matrix.IS_APPROXIMATE
        ours += width * round_up(matrix.K, K_STEP) * cost
        ours += _PARTIAL_PANEL * (width != matrix.N)
        stock += round_up(matrix.N, _STOCK_PANEL) * matrix.K
        columns += width
    # Our node takes as long to start as two of ONNX Runtime's.
    starts = _NODE * (len(matrices) + other_nodes - 2)
    if weights < _TINY and starts <= 0:
        return "it is too small to get faster"
    saved = _PASS * passed_columns + (starts / rows if rows else 0)
    if ours + _COLUMN * columns > _MARGIN * (stock + saved):
        return "its matrices are too narrow or too shallow to get faster"
    # There our product takes up to a tenth longer, and one node that it takes over is not enough.
    if max(weights, model_weights) < _LARGE and other_nodes < 2 and first.COST >= 1:
        return "the whole model stays in the cache, where ONNX Runtime's product is as fast"
    if ours + _LONE_COLUMN * columns > _LONE_MARGIN * stock + starts / 2 + _NODE / 2:
        return "its matrices are too shallow to get faster for a few rows"
    return None
