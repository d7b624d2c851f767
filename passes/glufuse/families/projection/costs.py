"""Estimates whether a fused Linear or MLP is as fast as the nodes that it replaces.

A float product alone is no faster than ONNX Runtime's, so a node has to make up for its padding
and its own steps with the work that it takes over. Costs are in multiply-adds for one row, and are
fitted to benchmarks/sweep.py.
"""

from __future__ import annotations

from collections.abc import Sequence

from glufuse.fusion.op_info import NODE_COST
from glufuse.weights.layout import CHUNK, K_STEP, PANEL, round_up
from glufuse.weights.matrix import Matrix

_STOCK_PANEL = 16  # columns in a panel of ONNX Runtime's packed weights
_COLUMN_COST = 10  # our loops' setup and stores, for each column
_ELEMENTWISE_COST = 8  # one of ONNX Runtime's elementwise passes, for each column
_PARTIAL_PANEL_COST = 1000  # a partly filled panel, whose stores are masked
_COPY_COST = 24  # each value of a row that has to be padded, and so cannot be read in place
_ROUNDING_COST = 30  # each value of a row that is rounded to a 16-bit integer
# With a single row, the setup for each column costs more. It counts for less beside large weights,
# which take longer to read.
_ONE_ROW_COLUMN_COST, _LARGE_ONE_ROW_COLUMN_COST = 64, 21
_ONE_ROW_MARGIN = 1.2
# From this many weights on, ONNX Runtime's product leaves the L2 cache and is as slow as ours.
_LARGE_WEIGHTS = 1 << 19
# A product of fewer weights than this takes less time than starting a node.
_TINY_WEIGHTS = 1 << 12
# From this K on, reading the padding of a narrow panel outweighs the rest of an MLP.
_LARGE_K = 2048
# Below this K, a group of quantized codes is mostly padding.
_MIN_QUANTIZED_K = 16
_USUAL_ROWS = 128
_MARGIN = 1.03
# A narrow product, such as a router's, counts for nothing in a model that is this many times its
# size with padding. It is fused like the model's other products.
_NEGLIGIBLE_FACTOR = 1000
# Fewer panels than this divide badly among threads.
_MIN_THREADED_PANELS = 4
# A product of at least this many weights runs on several threads.
_MIN_THREADED_WEIGHTS = 1 << 17


def why_slower(
    matrices: Sequence[Matrix],
    M: int | None,
    elementwise_columns: int,
    other_nodes: int,
    model_weights: int,
) -> str | None:
    """Returns why the fused node would not pay, or None if it would.

    `other_nodes` counts the replaced nodes that are not products. `elementwise_columns` is the
    total length of their passes over one row.
    """
    first, weights = matrices[0], sum(matrix.K * matrix.N for matrix in matrices)
    if first.row_group:
        deciding = matrices[:1] if first.K >= _LARGE_K else matrices
        padded = sum(matrix.K * round_up(matrix.N, PANEL) for matrix in matrices)
        matters = padded * _NEGLIGIBLE_FACTOR > model_weights
        if matters and all(matrix.N < _STOCK_PANEL for matrix in deciding):
            return "its output is too narrow to get faster"
        is_shallow = len(matrices) == 1 and first.K < _MIN_QUANTIZED_K
        return "it is too shallow to get faster" if is_shallow else None
    if first.IS_APPROXIMATE and weights < _TINY_WEIGHTS:
        return "it is too small to gain from 16-bit integers"
    is_large = weights >= _LARGE_WEIGHTS
    if not is_large and len(matrices) == 1 and not other_nodes and first.COST >= 1:
        return "it is a small product with nothing around it to take in"
    if first.N < _MIN_THREADED_PANELS * PANEL and first.K * first.N >= _MIN_THREADED_WEIGHTS:
        return "its output is too narrow to be shared among threads"
    stock = columns = 0.0
    ours: float = _COPY_COST * first.K if first.K % K_STEP else 0
    for matrix in matrices:
        padded_N = round_up(matrix.N, PANEL)
        cost = min(matrix.COST, 1) if is_large else matrix.COST
        ours += _ROUNDING_COST * round_up(matrix.K, CHUNK) * matrix.IS_APPROXIMATE
        ours += padded_N * round_up(matrix.K, K_STEP) * cost
        ours += _PARTIAL_PANEL_COST * (padded_N != matrix.N)
        stock += round_up(matrix.N, _STOCK_PANEL) * matrix.K
        columns += padded_N
    # Our node takes as long to start as two of ONNX Runtime's.
    starts = NODE_COST * (len(matrices) + other_nodes - 2)
    if weights < _TINY_WEIGHTS and starts <= 0:
        return "it is too small to get faster"
    saved = _ELEMENTWISE_COST * elementwise_columns + (starts / M if M else 0)
    saved += first.UNPACKING_COST * weights / (M or _USUAL_ROWS) if other_nodes else 0
    if ours + _COLUMN_COST * columns > _MARGIN * (stock + saved):
        return "its matrices are too narrow or too shallow to get faster"
    # When the whole model fits the cache, our product takes up to a tenth longer. Taking over one
    # other node does not make up for that.
    if max(weights, model_weights) < _LARGE_WEIGHTS and other_nodes < 2 and first.COST >= 1:
        return "the whole model stays in the cache, where ONNX Runtime's product is as fast"
    setup = (_LARGE_ONE_ROW_COLUMN_COST if is_large else _ONE_ROW_COLUMN_COST) * columns
    if ours + setup > _ONE_ROW_MARGIN * stock + starts / 2 + NODE_COST / 2:
        return "its matrices are too shallow to get faster for a few rows"
    return None
