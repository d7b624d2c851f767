"""What every format of weights can do. docs/ops.md has the layouts."""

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
    """Some columns of a stored [depth, width] matrix. Equal ones are packed once."""

    # The value of a fused node's attribute `format`, unless `format_name` is overridden.
    FORMAT: ClassVar[str]
    # The ops that multiply by a matrix in this format, and those that read its columns.
    PRODUCTS: ClassVar[tuple[str, ...]]
    LOOKUPS: ClassVar[tuple[str, ...]] = ()
    # Whether `--weights` applies.
    MAY_ROUND: ClassVar[bool] = False
    # Whether its products give up bits that the original's keep.
    IS_APPROXIMATE: ClassVar[bool] = False
    # The time of our product over ONNX Runtime's in float32, for many rows and cached weights.
    COST: ClassVar[float]

    K: int
    stored_N: int
    columns: range

    @property
    def N(self) -> int:
        return len(self.columns)

    @classmethod
    def read_product(cls, facts: Facts, node: ir.Node) -> Product | None:
        """None if the node is no product of rows and a matrix; a refusal if we cannot take it."""
        return None

    @classmethod
    def read_lookup(cls, facts: Facts, node: ir.Node) -> Lookup | None:
        """Likewise."""
        return None

    @property
    def original(self) -> Matrix:
        """As the model has it."""
        return self

    @property
    @abstractmethod
    def stored(self) -> Sequence[Weight]:
        """The tensors that must not be held twice."""

    @property
    @abstractmethod
    def floats(self) -> Weight | None:
        """The tensor that may be stored in 16 bits."""

    @property
    def format_name(self) -> str:
        return self.FORMAT

    def attributes(self, index: int) -> Mapping[str, int | Array]:
        """For a node that has it as matrix number `index`."""
        return {}

    @property
    def arithmetic(self) -> Mapping[str, int]:
        """For the check: how its products round, where their own nodes do not say."""
        return {}

    @property
    def row_group(self) -> int | None:
        """If rows are rounded to 8 bits for it, how many values share a scale."""
        return None

    @property
    def is_padded(self) -> bool:
        """Whether packing adds rows or columns of zeros, which a fallback has to cut off."""
        return self.N % PANEL != 0

    @property
    def format(self) -> object:
        """Equal for matrices that can share a node."""
        return self.format_name

    def repeats(self, other: Matrix) -> bool:
        """Whether it has the other's values, though perhaps from another tensor."""
        return self == other

    @abstractmethod
    def describe(self, float_types: str) -> str: ...

    @abstractmethod
    def pack(self, dtype: ir.DataType) -> dict[str, ir.TensorProtocol]:
        """A node's inputs, by role and in order. `dtype` is for `floats`."""

    @abstractmethod
    def multiply(self, op: Body, x: ir.Value, parts: Sequence[ir.Value], index: int) -> ir.Value:
        """Record the product with a node's matrix number `index`, from its packed `parts`."""

    def look_up(self, op: Body, indices: ir.Value, parts: Sequence[ir.Value]) -> ir.Value:
        """Record the reading of columns, if it has `LOOKUPS`."""
        raise NotImplementedError

    def _panels(
        self, read: Callable[[], Array], dtype: ir.DataType, depth: Sequence[int], *element: int
    ) -> ir.TensorProtocol:
        """[depth, column, *element] as [panel, *depth, column, *element], padded with zeros.

        It is packed anew whenever it is read, so that memory holds one matrix at a time.
        """
        shape = [-(-self.N // PANEL), *depth, PANEL, *element]
        chosen = slice(self.columns.start, self.columns.stop, self.columns.step)

        def build() -> ir.TensorProtocol:
            packed, matrix = np.zeros(shape, dtype.numpy()), read()[:, chosen]
            for panel, target in enumerate(packed.reshape(len(packed), -1, PANEL, *element)):
                part = matrix[:, panel * PANEL : (panel + 1) * PANEL]
                target[: part.shape[0], : part.shape[1]] = part
            return ir.Tensor(packed, dtype)

        return ir.LazyTensor(build, dtype, ir.Shape(shape))


def by_column(op: Body, panels: ir.Value) -> ir.Value:
    """Undo `_panels` for a node's tensor, as [column, the rest], but for the padding."""
    return op.Flatten(op.Transpose(panels, perm=[0, 2, 1]), axis=2)
