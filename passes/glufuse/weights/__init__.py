"""The ways of storing a matrix of weights. plugin/gemm/formats.cc has their rows."""

from glufuse.weights.dense import Dense
from glufuse.weights.dequantized import Dequantized
from glufuse.weights.matrix import Matrix
from glufuse.weights.nbits import NBits

# Those that a model can arrive in. The first that recognises a node has it.
FORMATS: tuple[type[Matrix], ...] = (Dequantized, Dense, NBits)

__all__ = ["FORMATS", "Matrix"]
