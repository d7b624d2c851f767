"""What every site can do."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from glufuse import ops, tiling
from glufuse.body import Body
from glufuse.facts import Facts
from glufuse.formats import Matrix
from glufuse.formats.store import Store
from glufuse.options import Options
from glufuse.shapes.known import Array

Inputs = Mapping[str, ir.Value]  # of a node or its function, by role
Shape = tuple[int, ...]
Attribute = int | float | tuple[int, ...] | Array

# For samples: several vectors and a tail at every width.
LONG_AXIS = 531
_SHORT_AXIS = 3
_SHORT_AXES = 3
_LEAST_ELEMENTS = 256
_MOST_DRAWS = 8


@dataclass(frozen=True)
class Form:
    """A fused node, but for its plan and its operands."""

    op: str
    attributes: Mapping[str, Attribute]
    roles: Sequence[str]  # of its inputs, in order
    weights: Mapping[str, ir.TensorProtocol] = field(default_factory=dict)  # by role
    description: str | None = None  # of the weights
    note: str | None = None
    # The stored tensors that lose bits, and to which type.
    rounded: Mapping[ir.Value, ir.DataType] = field(default_factory=dict)


class Site(ABC):
    """The nodes between `operands` and `outputs`, as one op. Each family is a frozen dataclass."""

    # Whether its kernel takes other loops for one row than for many.
    HAS_ROWS: ClassVar[bool] = False
    # Whether it keeps every bit of the original's result.
    IS_EXACT: ClassVar[bool] = False
    # The `perm` of a Transpose after its node, if that gives its output with the axes reordered.
    OUTPUT_AXES: ClassVar[tuple[int, ...]] = ()

    dtype: ir.DataType  # that it computes in

    @property
    @abstractmethod
    def kind(self) -> str: ...

    @property
    @abstractmethod
    def operands(self) -> tuple[ir.Value, ...]: ...

    @property
    @abstractmethod
    def outputs(self) -> tuple[ir.Value, ...]: ...

    @property
    def output(self) -> ir.Value:
        """The first, by which a site is known."""
        return self.outputs[0]

    @property
    def matrices(self) -> Sequence[Matrix]:
        return ()

    @property
    def is_approximate(self) -> bool:
        return any(matrix.IS_APPROXIMATE for matrix in self.matrices)

    @property
    def measured(self) -> Collection[ir.Value]:
        """Inner values that a Shape may read, since `measure` works their shapes out."""
        return ()

    def measure(self, op: Body, value: ir.Value) -> ir.Value:
        raise NotImplementedError

    def place(self, facts: Facts) -> ir.Value:
        """The output whose producer its node follows in the graph's order."""
        return min(self.outputs, key=facts.position)

    # The node

    @abstractmethod
    def form(self, store: Store) -> Form: ...

    @abstractmethod
    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        """Give each operand its role, perhaps after recording some nodes."""

    def needs_float32(self, facts: Facts) -> bool:
        """Whether its node takes and gives float32, between Casts.

        A graph's own inputs and outputs are really float16, so between them nothing is lost.
        """
        if self.dtype != ops.FLOAT16:
            return False
        graph = self.output.graph
        is_fed = any(value.producer() and value.graph is graph for value in self.operands)
        return is_fed or any(reader.graph is graph for reader in facts.readers(self.output))

    @property
    def unwidened(self) -> Collection[ir.Value]:
        """The operands and outputs that stay in 16 bits all the same."""
        return ()

    @abstractmethod
    def plan(self, facts: Facts, options: Options) -> tiling.Plan: ...

    @abstractmethod
    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        """Record the op's function. Every site of one op name must give the same one.

        ONNX Runtime 1.20 to 1.24 silently runs one overload's body for all of them, so a body
        takes its types and numbers from attributes.
        """

    def why_unprofitable(self, facts: Facts) -> str | None:
        return None

    # The check

    @property
    def arithmetic(self) -> Mapping[str, int]:
        """How its node rounds, as further attributes for the float64 rules."""
        return {}

    def gelu_nodes(self, facts: Facts) -> Collection[ir.Node]:
        return ()

    @abstractmethod
    def sample_shape(self, facts: Facts) -> Shape:
        """Its size does not grow with any size that a model only declares."""

    @abstractmethod
    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        """Sets of operands. Floats may be of any type."""

    # For the families

    def _plan(self, shape: Sequence[int | None], options: Options, **forms: bool) -> tiling.Plan:
        return tiling.plan(
            self.kind,
            shape,
            ops.type_name(self.dtype),
            target=options.target.name,
            workspace_budget=options.workspace_budget,
            **forms,
        )


def upper_bounds(facts: Facts, value: ir.Value, options: Options) -> list[int | None] | None:
    """Proved sizes, and the caller's bounds. A plan for a stale size would be slow on real ones."""
    hint = facts.hint(value)
    if hint is None:
        return None
    proved = facts.shape(value) or (None,) * len(hint.dims)
    return [size or bound for size, bound in zip(proved, hint.bounds(options.dims), strict=True)]


def assumed_rank(axis: int = -1) -> int:
    """For an input of unknown rank: one that has this axis, last only if that is -1."""
    return max(2, axis + 2, -axis)


def short_shape(facts: Facts, value: ir.Value, axis: int, length: int) -> Shape:
    """A small shape of the value's rank, with `length` elements along one axis."""
    sizes = facts.shape(value)
    rank = assumed_rank(axis) if sizes is None else len(sizes)
    shape = [_SHORT_AXIS if n >= rank - _SHORT_AXES else 1 for n in range(rank)]
    for n, size in enumerate(sizes or ()):
        shape[n] = min(size or _SHORT_AXIS, shape[n])
    if rank:
        shape[axis] = length
    return tuple(shape)


def draw_spread(
    random: np.random.Generator, shapes: Mapping[ir.Value, Shape]
) -> Iterator[dict[ir.Value, Array]]:
    """Values that are spread wide enough to reach an activation's tails and limits."""
    elements = max(map(math.prod, shapes.values()))
    for _ in range(min(-(-_LEAST_ELEMENTS // elements), _MOST_DRAWS)):
        yield {
            value: 2 ** random.uniform(-2, 4, shape) * random.standard_normal(shape)
            for value, shape in shapes.items()
        }
