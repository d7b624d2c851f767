"""Sizes below, at and above each tile of the matrix product, on any instruction set."""

from hypothesis import strategies as st

ROWS = [0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12, 13, 23, 24, 25, 37]
SIZES = st.sampled_from([1, 7, 8, 9, 31, 32, 33, 127, 128, 129, 200, 260])
BUDGETS = st.sampled_from([256, 2000, 30_000, None])
STORAGE = [("bfloat16",) * 3, ("float16",) * 3, ("float32",) * 3]
STORAGE += [("bfloat16", "bfloat16", "float32"), ("float32", "float32", "float16")]
BLOCK_SIZES = st.sampled_from([16, 32, 64, 128, 256])
BITS = st.sampled_from([4, 8])


def each(strategy):
    """One value for each projection."""
    return st.tuples(strategy, strategy, strategy)


# Keywords of `Weights`, for each way that quantized weights arrive.
_NBITS = {"block_size": each(BLOCK_SIZES), "level": st.sampled_from([0, 1, 4, 4])}
QUANTIZED = st.one_of(
    st.fixed_dictionaries({"bits": each(BITS), "zero_points": st.booleans(), **_NBITS}),
    st.fixed_dictionaries({"zero_points": st.just("float"), **_NBITS}),
    st.fixed_dictionaries(
        {
            "dequantized": st.sampled_from(["signed", "unsigned"]),
            "bits": BITS,
            "block_size": st.sampled_from([0, 16, 32, 256]),
            "zero_points": st.booleans(),
            "transposed": st.booleans(),
        }
    ),
)
