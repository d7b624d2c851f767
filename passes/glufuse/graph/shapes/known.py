"""What is known of one value: proved facts, and hints."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

Array = npt.NDArray[Any]
# A proved shape. None is a size that depends on the input, or that no rule gives.
Sizes = tuple[int | None, ...]
# A shape during inference, in which an unproved size may carry a symbolic name.
Dims = tuple[int | str | None, ...]

MAX_CONSTANT_ELEMENTS = 64
# A longer shape is taken for unknown, so that no chain of nodes can grow one.
MAX_RANK = 32
# Stands for an unproved size among the elements of a partial constant.
UNPROVED = np.iinfo(np.int64).min


@dataclass(frozen=True)
class Hint:
    """A likely shape. It may steer a plan or a refusal, but never make a rewrite legal.

    Nothing enforces a file's `value_info`, or that two sizes of one name are equal.
    """

    dims: Dims

    @property
    def sizes(self) -> list[int | None]:
        return [dim if isinstance(dim, int) else None for dim in self.dims]

    def bounds(self, by_name: Mapping[str, int]) -> list[int | None]:
        return [by_name.get(dim) if isinstance(dim, str) else None for dim in self.dims]


@dataclass(frozen=True)
class Known:
    """What is known of one value. It is hashable, so that equal nodes are inferred once."""

    dtype: ir.DataType | None = None
    dims: Dims | None = None
    is_sequence: bool = False  # whether it is a sequence of tensors of this type and shape
    data: bytes | None = None  # the elements, if it is a small constant
    is_partial: bool = False  # the data comes from a Shape, and holds UNPROVED
    # Whether it was computed by way of float16, where ONNX Runtime may round less often than we do.
    is_rough: bool = False

    @classmethod
    def of_array(cls, array: Array, *, from_shape: bool = False) -> Known:
        is_partial = from_shape and bool((array == UNPROVED).any())
        return cls(
            ir.DataType.from_numpy(array.dtype), array.shape, False, array.tobytes(), is_partial
        )

    @classmethod
    def of_tensor(cls, tensor: ir.TensorProtocol) -> Known:
        shape = tuple(tensor.shape.numpy())
        if math.prod(shape) > MAX_CONSTANT_ELEMENTS or tensor.dtype == ir.DataType.STRING:
            return cls(tensor.dtype, shape)
        return cls(tensor.dtype, shape, False, tensor.numpy().tobytes())

    @classmethod
    def of_declared_type(cls, value: ir.Value) -> Known:
        """Takes a value's declared type as proved, since ONNX Runtime refuses a wrong one."""
        is_sequence = isinstance(value.type, ir.SequenceType)
        element = value.type.elem_type if value.type and is_sequence else value.type
        return cls(value.dtype, None, is_sequence) if isinstance(element, ir.TensorType) else cls()

    @property
    def sizes(self) -> Sizes | None:
        if self.dims is None:
            return None
        return tuple(dim if isinstance(dim, int) else None for dim in self.dims)

    @property
    def elements(self) -> Array | None:
        """The data as an array, even if some of its elements are UNPROVED."""
        if self.data is None or self.dtype is None:
            return None
        shape = [size or 0 for size in self.sizes or ()]
        return np.frombuffer(self.data, self.dtype.numpy()).reshape(shape)

    @property
    def constant(self) -> Array | None:
        return None if self.is_partial else self.elements

    def with_dims(self, dims: Dims | None) -> Known:
        return Known(self.dtype, dims, self.is_sequence)

    def join(self, other: Known) -> Known:
        """Returns what is known of a value that may be either this one or `other`."""
        if self.dims is None or other.dims is None or len(self.dims) != len(other.dims):
            return (self if self.dtype else other).with_dims(None)
        pairs = zip(self.dims, other.dims, strict=True)
        return self.with_dims(tuple(a if a == b else None for a, b in pairs))


def declared_dims(value: ir.Value) -> Dims | None:
    """Returns the shape that the file declares. A negative size, as in some exports, is dynamic."""
    if value.shape is None:
        return None
    dims = (dim if isinstance(dim, int) else dim.value or None for dim in value.shape)
    return tuple(None if isinstance(dim, int) and dim < 0 else dim for dim in dims)


# Takes a node and what is known of its inputs, and returns what is known of its first outputs.
ShapeRule = Callable[[ir.Node, Sequence[Known]], list[Known]]
ShapeRules = Mapping[str, ShapeRule]  # by op type
