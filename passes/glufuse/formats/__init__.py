"""The ways of storing a matrix of weights. plugin/gemm/formats.cc has a row for each."""

from glufuse.formats.dense import Dense
from glufuse.formats.four_bit import FourBit
from glufuse.formats.matrix import Matrix

FORMATS: tuple[type[Matrix], ...] = (Dense, FourBit)

__all__ = ["FORMATS", "Matrix"]
