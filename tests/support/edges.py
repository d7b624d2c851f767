"""Sizes below, at and above each tile of the matrix product, on any instruction set."""

from hypothesis import strategies as st

ROWS = [0, 1, 2, 3, 5, 6, 7, 11, 12, 13, 23, 24, 25, 37]
SIZES = st.sampled_from([1, 7, 8, 9, 31, 32, 33, 127, 128, 129, 200, 260])
BUDGETS = st.sampled_from([256, 2000, 30_000, None])
STORAGE = [("bfloat16",) * 3, ("float16",) * 3, ("float32",) * 3]
STORAGE += [("bfloat16", "bfloat16", "float32"), ("float32", "float32", "float16")]
