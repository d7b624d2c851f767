"""The ways of storing a matrix of weights. plugin/gemm/formats.cc has their rows."""

from glufuse.formats.dense import Dense
from glufuse.formats.dequantized import Dequantized
from glufuse.formats.matrix import Matrix
from glufuse.formats.nbits import NBits

# Those that a model can arrive in. The first that recognises a node has it.
FORMATS: tuple[type[Matrix], ...] = (Dequantized, Dense, NBits)

__all__ = ["FORMATS", "Matrix"]
