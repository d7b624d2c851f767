"""The storage formats of weight matrices. plugin/gemm/formats.cc has the kernels' table of them."""

from glufuse.weights.dense import Dense
from glufuse.weights.dequantized import Dequantized
from glufuse.weights.matrix import Matrix
from glufuse.weights.nbits import NBits

# The formats that an input model can use. A node belongs to the first one that recognises it.
FORMATS: tuple[type[Matrix], ...] = (Dequantized, Dense, NBits)

__all__ = ["FORMATS", "Matrix"]
