"""Reading and making a large matrix a strip at a time, so that memory never holds it whole."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from glufuse.files.tensors import StoredTensor


class Stacked(ir.LazyTensor):
    """Lazy tensors, joined along their first axis."""

    def __init__(self, parts: Sequence[ir.TensorProtocol]) -> None:
        sizes = [part.shape.numpy() for part in parts]
        shape, dtype = [sum(size[0] for size in sizes), *sizes[0][1:]], parts[0].dtype
        for part, size in zip(parts, sizes, strict=True):
            assert (part.dtype, size[1:]) == (dtype, sizes[0][1:])

        def build() -> ir.TensorProtocol:
            whole, start = np.empty(shape, dtype.numpy()), 0
            for part, size in zip(parts, sizes, strict=True):
                whole[start : start + size[0]] = part.numpy()
                start += size[0]
            return ir.Tensor(whole, dtype)

        super().__init__(build, dtype, ir.Shape(shape))
        self.parts = parts


def stacked(parts: Sequence[ir.TensorProtocol]) -> ir.TensorProtocol:
    return parts[0] if len(parts) == 1 else Stacked(parts)


def has_strips(tensor: ir.TensorProtocol) -> bool:
    """Whether a tensor is a float matrix that can be read from its data file in strips.

    Tensors that are in memory already, or that pack several values into a byte, are not.
    """
    is_matrix = len(tensor.shape) == 2 and tensor.dtype.is_floating_point()
    return isinstance(tensor, StoredTensor) and is_matrix and tensor.dtype.bitwidth >= 8


def strip_of(tensor: ir.TensorProtocol, axis: int, chosen: range) -> ir.TensorProtocol:
    """Some adjacent rows or columns of a matrix that `has_strips`, read when they are used."""
    assert isinstance(tensor, StoredTensor)
    rows, width = tensor.shape.numpy()
    shape = (rows, len(chosen)) if axis else (len(chosen), width)

    def build() -> ir.TensorProtocol:
        if axis:
            array = tensor.read_runs(range(chosen.start, rows * width, width), len(chosen))
        else:
            array = tensor.read_runs([chosen.start * width], len(chosen) * width)
        return ir.Tensor(array.reshape(shape), tensor.dtype)

    return ir.LazyTensor(build, tensor.dtype, ir.Shape(shape))


def slicer(tensor: ir.TensorProtocol) -> Callable[[range], ir.TensorProtocol]:
    """Returns a function that gives a range of the tensor's first axis, read when it is used."""
    rest = tensor.shape.numpy()[1:]
    # A tensor that lies in the model's own file would be decoded anew for each part.
    whole = functools.cache(tensor.numpy)

    def part(chosen: range) -> ir.TensorProtocol:
        shape, size = (len(chosen), *rest), math.prod(rest)

        def build() -> ir.TensorProtocol:
            if isinstance(tensor, StoredTensor) and tensor.dtype.bitwidth >= 8:
                array = tensor.read_runs([chosen.start * size], len(chosen) * size)
            else:
                array = whole()[chosen.start : chosen.stop]
            return ir.Tensor(array.reshape(shape), tensor.dtype)

        return ir.LazyTensor(build, tensor.dtype, ir.Shape(shape))

    return part
