"""The interface of a site: a group of nodes that one fused node replaces."""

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

# A role is the name of one input of a fused node and of its function, such as "x". This maps each
# role to its value.
Inputs = Mapping[str, ir.Value]
Shape = tuple[int, ...]
Attribute = int | float | str | tuple[int, ...] | Array

# An axis of this length in the check's samples fills several SIMD vectors and leaves a tail, at
# every vector width.
LONG_AXIS = 531
# This stands for an absent input of a fused node, so that the others keep their places.
ABSENT = np.array(0, np.float32)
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
    """Describes a fused node: its op, attributes and packed weights.

    The plan and the operands are added later, by `Replacement`.
    """

    op: str | Pool  # a fixed op name, or the pool to take one from
    attributes: Mapping[str, Attribute]
    roles: Sequence[str]  # the role of each of the node's inputs, in order
    # The packed weights, by role. `Site.connect` gives the inputs of all other roles.
    weights: Mapping[str, ir.TensorProtocol] = field(default_factory=dict)
    description: str | None = None  # how the weights are stored, for the report
    note: str | None = None  # a remark on this site, for the report
    # The model's stored tensors that packing rounds, each with the type that it is rounded to.
    rounded: Mapping[ir.Value, ir.DataType] = field(default_factory=dict)


class Sample(NamedTuple):
    """A site as the check runs it, perhaps smaller than the model has it."""

    site: Site
    spec: NodeSpec
    probe: Probe


class Site(ABC):
    """The nodes between `operands` and `outputs`, which one fused node replaces.

    Each subclass is a frozen dataclass. Its members say which nodes it covers, build the fused node
    and its fallback function, and give the check its inputs. The check runs the kernel, the
    fallback and the original nodes on those samples, and compares each with a float64 evaluation.
    """

    # Whether its kernel has other loops for one row than for many. If so, the check runs both.
    HAS_ROWS: ClassVar[bool] = False
    # Whether an option has made it round its activations to 8 bits, unlike its original nodes.
    rounds_more: bool = False
    # Whether ONNX Runtime can run its original nodes on a CPU. If not, only float64 judges it.
    original_runs: bool = True
    # Whether its node keeps every bit of the original's result. Only then is it fused ahead of a
    # dynamic quantizer by default.
    IS_EXACT: ClassVar[bool] = False
    # Whether the sites of its kind pay only together. If one fails the check, the others of that
    # kind are then not fused in that round, but matched again in the next.
    PAYS_IN_GROUPS: ClassVar[bool] = False

    dtype: ir.DataType  # the element type that the original nodes compute in

    @property
    @abstractmethod
    def kind(self) -> str:
        """The entry of `Family.kinds` that this site is reported and skipped under."""

    @property
    @abstractmethod
    def operands(self) -> tuple[ir.Value, ...]:
        """The values that flow into the site, apart from the constants that its node takes in."""

    @property
    @abstractmethod
    def outputs(self) -> tuple[ir.Value, ...]:
        """The values that the fused node replaces, in the order of that node's outputs."""

    @property
    def output(self) -> ir.Value:
        """The first output, which identifies the site in the report and in refusals."""
        return self.outputs[0]

    @property
    def output_axes(self) -> tuple[int, ...]:
        """The `perm` of a Transpose that follows its node, if that node reorders the axes."""
        return ()

    @property
    def has_op(self) -> bool:
        """Whether the site can become a node of its own.

        If not, it is fused only when a later family's site absorbs it.
        """
        return True

    def supersedes(self, refusal: Refusal) -> bool:
        """Whether this site makes a refusal at one of its nodes no longer worth reporting."""
        return True

    @property
    def matrices(self) -> Sequence[Matrix]:
        """The constant weight matrices that its node reads."""
        return ()

    @property
    def is_approximate(self) -> bool:
        """Whether a matrix is in a format that changes results, such as 16-bit integers."""
        return any(matrix.IS_APPROXIMATE for matrix in self.matrices)

    @property
    def measured(self) -> Collection[ir.Value]:
        """The inner values that a Shape node may read without preventing the fusion.

        `measure` computes their shapes once the values themselves are gone.
        """
        return ()

    def measure(self, op: Body, value: ir.Value) -> ir.Value:
        """Records nodes in `op` that compute the shape of a `measured` value, and returns it."""
        raise NotImplementedError

    def place(self, facts: Facts) -> ir.Value:
        """Returns the output at whose producer the fused node is inserted into the graph."""
        return min(self.outputs, key=facts.position)

    # Building the fused node

    @abstractmethod
    def spec(self, store: Store) -> NodeSpec:
        """Describes the fused node, with its weights packed through `store`."""

    @abstractmethod
    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        """Returns the fused node's inputs by role, apart from the weights.

        `operands` stand for `self.operands`, in order. Nodes that are recorded in `op` go before
        the fused node.
        """

    def needs_float32(self, facts: Facts) -> bool:
        """Whether the node of a 16-bit site takes and gives float32, between Casts.

        ONNX Runtime keeps float32 between the nodes of a float16 model. A graph's own inputs and
        outputs are really float16, so a site that touches only those loses nothing in float16.
        """
        if self.dtype != ops.FLOAT16:
            return False
        graph = self.output.graph
        is_fed = any(value.producer() and value.graph is graph for value in self.operands)
        return is_fed or any(reader.graph is graph for reader in facts.readers(self.output))

    @property
    def unwidened(self) -> Collection[ir.Value]:
        """The operands and outputs that stay in 16 bits even if the site `needs_float32`."""
        return ()

    @abstractmethod
    def plan(self, facts: Facts, options: Options) -> Plan:
        """Chooses the node's tile and workspace, for the options' target and budget."""

    @abstractmethod
    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        """Records the op's fallback function in `op`, and returns the function's outputs.

        An input that is a weight has the type of its tensor. All sites of an op that has no pool
        must give the same body. Even with a pool, sizes and numbers come from attributes, so that a
        model needs few bodies. Function overloads cannot be used instead: up to 1.26, ONNX Runtime
        silently runs one overload's body for all.
        """

    @property
    def min_workspace(self) -> int:
        """The workspace budget, in bytes, below which the site is left alone.

        If this is 0, a budget that is too small for the plan is an error instead.
        """
        return 0

    def why_unprofitable(self, facts: Facts) -> str | None:
        """Returns the reason why fusing would not pay, or None. `everywhere` overrides it."""
        return None

    # Checking the fused node

    @property
    def arithmetic(self) -> Mapping[str, int]:
        """Extra attributes for the float64 reference rules, which say how the kernel rounds."""
        return {}

    @property
    def check_key(self) -> object:
        """Whatever `connect` depends on that the node's attributes do not show.

        Otherwise equal sites share one check, unless they differ in this key.
        """
        return None

    def exact_constants(self, facts: Facts) -> Mapping[ir.Value, float]:
        """Maps scalars that the model has rounded to the exact numbers that the check uses."""
        return {}

    def derived_operand(self, facts: Facts) -> ir.Value | None:
        """Returns an operand that the model computes from another one, or None.

        The check then computes that operand too, instead of drawing it at random.
        """
        return None

    def sample_target(self, node: ir.Node) -> Shape | None:
        """Returns the shape that one of its Reshapes or Expands must give on the samples.

        The node's own target fits only the model's sizes. None means that the node needs no other.
        """
        return None

    def shortened(self, spec: NodeSpec, probe: Probe) -> Sample:
        """Returns the site as the check runs it: on shorter axes, if its own are too long."""
        return Sample(self, spec, probe)

    def strips(self, spec: NodeSpec, probe: Probe) -> list[Sample]:
        """Splits the site into parts that the check runs one at a time, to save memory.

        Together they stand for the whole node. With an empty list, the site is checked whole.
        """
        return []

    def with_infinities(self, arrays: list[Array]) -> list[Array] | None:
        """Returns the sample operands with infinities put in, or None to skip that test.

        On those, the kernel must be finite wherever the original is.
        """
        return None

    @abstractmethod
    def sample_shape(self, facts: Facts) -> Shape:
        """Returns the shape that the check passes to `draw`.

        It must not grow with any size that a model only declares.
        """

    @abstractmethod
    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        """Yields sets of random operands for the check, each with an array for every operand.

        Floats may be of any type, since the check rounds them to the site's.
        """

    # Helpers for subclasses

    def _request(self, shape: Sequence[int | None], options: Options, **flags: bool) -> PlanRequest:
        dtype = ops.type_name(self.dtype)
        return PlanRequest(self.kind, shape, dtype, options.target, options.workspace_budget, flags)


class RoleSite(Site):
    """A site that keeps its operands by role, and whose node computes in float32."""

    inputs: Mapping[str, ir.Value]

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return tuple(self.inputs.values())

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        return dict(zip(self.inputs, operands, strict=True))

    def needs_float32(self, facts: Facts) -> bool:
        return self.dtype != ops.FLOAT32


def upper_bounds(facts: Facts, value: ir.Value, options: Options) -> list[int | None] | None:
    """Returns the sizes to plan a value for, or None if its rank is unknown.

    Each is a proved size, the caller's bound for that dimension, or None. Declared sizes are not
    used, since a plan for a stale size would be slow on the real ones.
    """
    hint = facts.hint(value)
    if hint is None:
        return None
    proved = facts.shape(value) or (None,) * len(hint.dims)
    return [size or bound for size, bound in zip(proved, hint.bounds(options.dims), strict=True)]


def assumed_rank(axis: int = -1) -> int:
    """Returns a rank to assume for an input whose rank is unknown.

    The rank includes `axis`, which is the last axis only if it is -1.
    """
    return max(2, axis + 2, -axis)


def short_shape(facts: Facts, value: ir.Value, axis: int, length: int) -> Shape:
    """Returns a small shape of the value's rank, with `length` elements along `axis`."""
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
    """Yields random arrays, spread widely enough to reach an activation's tails and limits."""
    elements = max(map(math.prod, shapes.values()))
    for _ in range(min(-(-_MIN_ELEMENTS // elements), _MAX_DRAWS)):
        yield {
            value: 2 ** random.uniform(-2, 4, shape) * random.standard_normal(shape)
            for value, shape in shapes.items()
        }
