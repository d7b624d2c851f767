"""What every site can do."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from glufuse.fusion.options import Options
from glufuse.fusion.probe import Probe
from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.facts import Facts
from glufuse.graph.refusals import Refusal
from glufuse.graph.shapes.known import Array
from glufuse.weights.matrix import Matrix
from glufuse.weights.store import Store
from glufuse.workspace.plan import Plan, PlanRequest

Inputs = Mapping[str, ir.Value]  # of a node or its function, by role
Shape = tuple[int, ...]
Attribute = int | float | str | tuple[int, ...] | Array

# For samples: several vectors and a tail at every width.
LONG_AXIS = 531
_SHORT_AXIS = 3
_SHORT_AXES = 3
_MIN_ELEMENTS = 256
_MAX_DRAWS = 8


@dataclass(frozen=True)
class Pool:
    """The numbered names of one kernel, such as MLP_1 to MLP_12.

    A function has one body for each name. So each distinct body in a model takes a name of its
    own, and is straight-line code, which ONNX Runtime loads far faster than code with Ifs.
    """

    base: str
    size: int

    @property
    def names(self) -> list[str]:
        return [f"{self.base}_{number}" for number in range(1, self.size + 1)]


@dataclass(frozen=True)
class NodeSpec:
    """A fused node, but for its plan and its operands."""

    op: str | Pool
    attributes: Mapping[str, Attribute]
    roles: Sequence[str]  # of its inputs, in order
    weights: Mapping[str, ir.TensorProtocol] = field(default_factory=dict)  # by role
    description: str | None = None  # of the weights
    note: str | None = None
    # The stored tensors that lose bits, and to which type.
    rounded: Mapping[ir.Value, ir.DataType] = field(default_factory=dict)


class Sample(NamedTuple):
    """A site as the check runs it, perhaps smaller than the model has it."""

    site: Site
    spec: NodeSpec
    probe: Probe


class Site(ABC):
    """The nodes between `operands` and `outputs`, as one op. Each family is a frozen dataclass."""

    # Whether its kernel takes other loops for one row than for many.
    HAS_ROWS: ClassVar[bool] = False
    # Whether it keeps every bit of the original's result.
    IS_EXACT: ClassVar[bool] = False
    # The `perm` of a Transpose after its node, if that gives its output with the axes reordered.
    OUTPUT_AXES: ClassVar[tuple[int, ...]] = ()
    # Whether the sites of its kind pay only together, so that one failure makes the others wait.
    PAYS_IN_GROUPS: ClassVar[bool] = False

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
    def has_op(self) -> bool:
        """False for a site that is fused only if a later family's site takes it in."""
        return True

    def supersedes(self, refusal: Refusal) -> bool:
        """Whether a refusal at one of its nodes is no longer worth reporting."""
        return True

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
    def spec(self, store: Store) -> NodeSpec: ...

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
    def plan(self, facts: Facts, options: Options) -> Plan: ...

    @abstractmethod
    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        """Record the op's function. An input that is a weight has the type of its tensor.

        All sites of an op that has no pool must give the same body. Sizes and numbers come from
        attributes in any case, so that a model needs few bodies. Overloads are no way out: up to
        1.26, ONNX Runtime silently runs one overload's body for all.
        """

    @property
    def min_workspace(self) -> int:
        """Under a smaller budget it is left alone. With 0, too small a budget is an error."""
        return 0

    def why_unprofitable(self, facts: Facts) -> str | None:
        return None

    # The check

    @property
    def arithmetic(self) -> Mapping[str, int]:
        """How its node rounds, as further attributes for the float64 rules."""
        return {}

    @property
    def check_key(self) -> object:
        """What `connect` depends on. Sites that differ in it are checked apart."""
        return None

    def exact_constants(self, facts: Facts) -> Mapping[ir.Value, float]:
        """The numbers that some of the model's rounded scalars stand for."""
        return {}

    def derived_operand(self, facts: Facts) -> ir.Value | None:
        """An operand that the model computes from another, so that it cannot be drawn freely."""
        return None

    def sample_target(self, node: ir.Node) -> Shape | None:
        """The shape for one of its Reshapes or Expands to give, on the check's samples."""
        return None

    def shortened(self, spec: NodeSpec, probe: Probe) -> Sample:
        """The site on shorter axes, if its own would make the samples large."""
        return Sample(self, spec, probe)

    def strips(self, spec: NodeSpec, probe: Probe) -> list[Sample]:
        """Parts that together stand for the whole node, if that saves memory."""
        return []

    def with_infinities(self, arrays: list[Array]) -> list[Array] | None:
        """Operands with infinities, if the kernel must be finite wherever the original is."""
        return None

    @abstractmethod
    def sample_shape(self, facts: Facts) -> Shape:
        """Its size does not grow with any size that a model only declares."""

    @abstractmethod
    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        """Sets of operands. Floats may be of any type."""

    # For the families

    def _request(self, shape: Sequence[int | None], options: Options, **flags: bool) -> PlanRequest:
        dtype = ops.type_name(self.dtype)
        return PlanRequest(self.kind, shape, dtype, options.target, options.workspace_budget, flags)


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
    for _ in range(min(-(-_MIN_ELEMENTS // elements), _MAX_DRAWS)):
        yield {
            value: 2 ** random.uniform(-2, 4, shape) * random.standard_normal(shape)
            for value, shape in shapes.items()
        }
