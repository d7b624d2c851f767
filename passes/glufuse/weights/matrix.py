"""The interface that every weight format implements. docs/ops.md has the packed layouts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from glufuse.graph.body import Body
from glufuse.graph.facts import Facts
from glufuse.graph.shapes.known import Array
from glufuse.weights.layout import PANEL
from glufuse.weights.stored import Weight


class Product(NamedTuple):
    """A node that gives scale * (its first input @ matrix) + bias_scale * bias."""

    matrix: Matrix
    scale: float = 1.0
    bias: ir.Value | None = None
    bias_scale: float = 1.0


class Lookup(NamedTuple):
    """A node that gives the columns of a matrix at some indices."""

    matrix: Matrix
    indices: ir.Value


@dataclass(frozen=True)
class Matrix(ABC):
    """Some or all columns of a stored [K, stored_N] matrix. Equal matrices are packed once."""

    # The value of a fused node's attribute `format`, unless `format_name` is overridden.
    FORMAT: ClassVar[str]
    # The ops that multiply by a matrix in this format, and those that read its columns.
    PRODUCTS: ClassVar[tuple[str, ...]]
    LOOKUPS: ClassVar[tuple[str, ...]] = ()
    # Whether the option `--weights` may round it to a 16-bit float type.
    MAY_ROUND: ClassVar[bool] = False
    # Whether its products are less precise than the original model's.
    IS_APPROXIMATE: ClassVar[bool] = False
    # The time of our product divided by that of ONNX Runtime's float32 one, for many rows and
    # weights that are in the cache.
    COST: ClassVar[float]
    # The multiply-adds that take ONNX Runtime as long as unpacking one weight, in every run.
    UNPACKING_COST: ClassVar[float] = 0

    K: int
    stored_N: int
    columns: range

    @property
    def N(self) -> int:
        return len(self.columns)

    @classmethod
    def read_product(cls, facts: Facts, node: ir.Node) -> Product | None:
        """Reads a node that multiplies rows by a matrix in this format, or returns None.

        Raises Refused for such a product that cannot be fused.
        """
        return None

    @classmethod
    def read_lookup(cls, facts: Facts, node: ir.Node) -> Lookup | None:
        """Reads a node that gathers from a table in this format, or returns None.

        Raises Refused for such a lookup that cannot be fused.
        """
        return None

    @property
    def original(self) -> Matrix:
        """The matrix in the format of the input model, before any conversion to int16."""
        return self

    @property
    @abstractmethod
    def stored(self) -> Sequence[Weight]:
        """The model's tensors that packing replaces, and that must not stay beside their copies."""

    @property
    @abstractmethod
    def floats(self) -> Weight | None:
        """The float tensor (weights or scales) that may be stored in 16 bits, if there is one."""

    @property
    def format_name(self) -> str:
        return self.FORMAT

    def attributes(self, index: int) -> Mapping[str, int | Array]:
        """Returns the format's attributes for a fused node whose matrix number `index` this is."""
        return {}

    @property
    def arithmetic(self) -> Mapping[str, int]:
        """Tells the float64 check of rounding that the original nodes do not state."""
        return {}

    @property
    def row_group(self) -> int | None:
        """How many values of an input row share an 8-bit scale, or None if rows are not 8-bit."""
        return None

    @property
    def is_padded(self) -> bool:
        """Whether packing adds rows or columns of zeros, which a fallback has to cut off."""
        return self.N % PANEL != 0

    @property
    def format(self) -> object:
        """A key that is equal for matrices that can share a fused node."""
        return self.format_name

    def repeats(self, other: Matrix) -> bool:
        """Whether it has the other's values, though perhaps from another tensor."""
        return self == other

    @abstractmethod
    def describe(self, float_types: str) -> str: ...

    @abstractmethod
    def pack(self, dtype: ir.DataType) -> dict[str, ir.TensorProtocol]:
        """Returns the packed tensors by input role, in order. `floats` is stored as `dtype`."""

    def multiply(self, op: Body, x: ir.Value, parts: Sequence[ir.Value], index: int) -> ir.Value:
        """Records x @ matrix in a function body, from the packed `parts` of matrix `index`.

        Formats with `PRODUCTS` implement it.
        """
        raise NotImplementedError

    def look_up(self, op: Body, indices: ir.Value, parts: Sequence[ir.Value]) -> ir.Value:
        """Records a gather of columns in a function body. Formats with `LOOKUPS` implement it."""
        raise NotImplementedError

    def _panels(
        self, read: Callable[[], Array], dtype: ir.DataType, K_dims: Sequence[int], *element: int
    ) -> ir.TensorProtocol:
        """Packs [k, column, *element] as [panel, *K_dims, column, *element], padded with zeros.

        The tensor is packed anew whenever it is read, so that memory holds one matrix at a time.
        """
        shape = [-(-self.N // PANEL), *K_dims, PANEL, *element]
        chosen = slice(self.columns.start, self.columns.stop, self.columns.step)

        def build() -> ir.TensorProtocol:
            packed, matrix = np.zeros(shape, dtype.numpy()), read()[:, chosen]
            for panel, target in enumerate(packed.reshape(len(packed), -1, PANEL, *element)):
                part = matrix[:, panel * PANEL : (panel + 1) * PANEL]
                target[: part.shape[0], : part.shape[1]] = part
            return ir.Tensor(packed, dtype)

        return ir.LazyTensor(build, dtype, ir.Shape(shape))


def by_column(op: Body, panels: ir.Value) -> ir.Value:
    """Records the inverse of `_panels`. The result is [column, the rest], and is still padded."""
    return op.Flatten(op.Transpose(panels, perm=[0, 2, 1]), axis=2)
