"""The sizes of the packed layout of weights. plugin/gemm/ has the same constants."""

from __future__ import annotations

PANEL = 32  # columns of weights that are stored together
K_STEP = 8  # a matrix's rows are padded to a multiple of this
MAX_SIDE = 1 << 24  # the largest K or N that a kernel accepts
# This many values of a row share a scale when it is quantized to 8 bits, unless the weights' blocks
# are smaller.
GROUP = 32
CHUNK = 128  # values along K that are multiplied at a time


def ceil_div(size: int, piece: int) -> int:
    return -(-size // piece)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
