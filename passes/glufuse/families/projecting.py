"""What Linear and the MLPs share: projections, a normalization before them and a residual after."""

from __future__ import annotations

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse import ops, tiling
from glufuse.body import Body, number
from glufuse.facts import Facts
from glufuse.families import costs
from glufuse.families.elementwise import Elementwise
from glufuse.families.site import Form, Inputs, Shape, Site, upper_bounds
from glufuse.formats import Matrix
from glufuse.formats.store import Packed, Store
from glufuse.options import Options
from glufuse.shapes.known import Array
from glufuse.tiling.gemm import GROUP
from glufuse.tiling.planner import product

# Whatever the size of the weights, some of these rows reach the bend of an activation.
_ROW_SCALES = 2.0 ** np.array([0, *range(-12, 14)])
# A function cannot take optional inputs, so this stands for an absent one.
_ABSENT = number(0)


@dataclass(frozen=True, eq=False)
class Projection:
    """output = scale * (input @ matrix) + bias"""

    input: ir.Value
    output: ir.Value
    matrix: Matrix
    scale: float = 1.0
    bias: Array | None = None  # float32, one for each column


@dataclass(frozen=True, eq=False)
class Normalization:
    """output = input / sqrt(mean(input^2) + epsilon) * weights, along the last axis"""

    input: ir.Value
    output: ir.Value
    weights: Array
    epsilon: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Projecting(Site):
    HAS_ROWS = True

    projections: tuple[Projection, ...]
    results: tuple[ir.Value, ...]
    dtype: ir.DataType
    activation: Elementwise | None = None
    normalization: Normalization | None = None
    residual: ir.Value | None = None
    note: str | None = None  # for the report

    @property
    @abstractmethod
    def family(self) -> str:
        """The start of its op's name."""

    @property
    def has_epilogue(self) -> bool:
        """Whether its op takes an activation and a residual."""
        return len(self.results) == 1

    @property
    def x(self) -> ir.Value:
        return (self.normalization or self.projections[0]).input

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return (self.x, self.residual) if self.residual else (self.x,)

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return self.results

    @property
    def matrices(self) -> Sequence[Matrix]:
        return [projection.matrix for projection in self.projections]

    @property
    def measured(self) -> Collection[ir.Value]:
        return [self.normalization.output] if self.normalization else []

    def measure(self, op: Body, value: ir.Value) -> ir.Value:
        return op.Shape(self.x)

    def form(self, store: Store) -> Form:
        norm = self.normalization
        attributes: dict[str, int | Array] = {
            "normalizes": np.array(norm is not None, np.int64),
            "epsilon": number(norm.epsilon if norm else 0),
            "weight_type": int(self.dtype),
        }
        weights = {"norm_weights": store.vector(norm.weights if norm else _ABSENT)}
        roles = ["x", "norm_weights"]
        if self.has_epilogue:
            attributes |= self._epilogue_attributes()
            roles.append("residual")
            if self.residual is None:
                weights["residual"] = store.vector(_ABSENT)
        all_packed = list(map(store.matrix, self.matrices))
        for index, (projection, packed) in enumerate(
            zip(self.projections, all_packed, strict=True)
        ):
            attributes |= matrix_attributes(projection.matrix, index)
            attributes[f"scale_{index}"] = number(projection.scale)
            attributes[f"biased_{index}"] = int(projection.bias is not None)
            bias = store.vector(_ABSENT if projection.bias is None else projection.bias)
            for part, tensor in {**packed.parts, "bias": bias}.items():
                roles.append(f"{part}_{index}")
                weights[roles[-1]] = tensor
        form = packed_form(self.family, attributes, roles, weights, self.matrices, all_packed)
        return dataclasses.replace(form, note=form.note or self.note)

    def _epilogue_attributes(self) -> dict[str, int | Array]:
        activation = self.activation
        parameters = {**ops.GATE_PARAMETERS, **(activation.parameters if activation else {})}
        return {
            "adds_residual": int(self.residual is not None),
            "activation": np.array(activation.gate.code if activation else 0, np.int64),
            **{name: number(value) for name, value in parameters.items()},
        }

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        return dict(zip(("x", "residual"), operands, strict=False))

    def needs_float32(self, facts: Facts) -> bool:
        return self.dtype != ops.FLOAT32

    def why_unprofitable(self, facts: Facts) -> str | None:
        widths = []  # of each elementwise node that ONNX Runtime would run
        for projection in self.projections:
            widths += [projection.matrix.width] * (projection.bias is not None)
        first, last = self.matrices[0].width, self.matrices[-1].width
        widths += [last] * (self.residual is not None)
        columns = 0
        if self.activation:
            widths += [first] * (1 + self.activation.has_value)
            columns += 0 if self.activation.gate is ops.REGLU else first
        # Each projection of a group would read the input anew.
        columns += sum(matrix.width for matrix in self.matrices) * (not self.has_epilogue)
        sizes = facts.shape(self.x)
        rows = None if sizes is None else product(sizes[:-1])
        nodes = len(widths) + (self.normalization is not None)
        return costs.why_slower(
            self.matrices, rows, columns + sum(widths), nodes, facts.stored_size
        )

    def _rows(self, facts: Facts, options: Options) -> int | None:
        shape = upper_bounds(facts, self.x, options)
        return None if shape is None else product(shape[:-1])

    def _plan_products(self, shape: Sequence[int | None], options: Options) -> tiling.Plan:
        """Rows in smaller groups take more room, so they are given that of float rows."""
        is_compact = all(matrix.row_group == GROUP for matrix in self.matrices)
        return self._plan(shape, options, integer=is_compact)

    def _record_input(self, op: Body, inputs: Inputs) -> ir.Value:
        def normalize(op: Body) -> ir.Value:
            return op.normalize(inputs["x"], inputs["norm_weights"], op.parameter("epsilon"))

        return op.when("normalizes", 1, normalize, inputs["x"])

    def _record_projection(self, op: Body, x: ir.Value, inputs: Inputs, index: int) -> ir.Value:
        *parts, bias = (value for role, value in inputs.items() if role.endswith(f"_{index}"))
        sums = self.matrices[index].multiply(op, x, parts, index)
        return op.Add(op.Mul(sums, op.parameter(f"scale_{index}")), bias)

    def _record_activation(
        self, op: Body, gate: ir.Value, value: ir.Value | None = None
    ) -> ir.Value:
        result = gate
        for row in ops.GATES:
            if value is not None or not row.needs_value:
                result = op.when(
                    "activation",
                    row.code,
                    functools.partial(row.record, gate=gate, value=value),
                    result,
                )
        return result

    def gelu_nodes(self, facts: Facts) -> Collection[ir.Node]:
        return self.activation.gelu_nodes(facts) if self.activation else ()

    def sample_shape(self, facts: Facts) -> Shape:
        sizes = facts.shape(self.x)
        rank = 2 if sizes is None else len(sizes)
        return (*[1] * (rank - 2), len(_ROW_SCALES), self.matrices[0].depth)[-rank:]

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        spread = _ROW_SCALES[:, None] if len(shape) > 1 else 1
        arrays = {self.x: spread * random.standard_normal(shape)}
        if self.residual and self.residual is not self.x:
            # Large enough to be missed, and too small to hide the product in its rounding.
            values = random.standard_normal((*shape[:-1], self.matrices[-1].width))
            arrays[self.residual] = spread * values / 16
        yield arrays


def matrix_attributes(matrix: Matrix, index: int) -> dict[str, int | Array]:
    """A kernel and MatMulNBits read integers; a function can only compute with a tensor."""
    shape = np.array([matrix.depth, matrix.width], np.int64)
    sizes = {f"depth_{index}": matrix.depth, f"width_{index}": matrix.width}
    return {**sizes, f"shape_{index}": shape, **matrix.attributes(index)}


def packed_form(
    family: str,
    attributes: dict[str, int | Array],
    roles: Sequence[str],
    weights: dict[str, ir.TensorProtocol],
    matrices: Sequence[Matrix],
    all_packed: Sequence[Packed],
) -> Form:
    types = dict.fromkeys(packed.dtype for packed in all_packed)
    names = " and ".join(map(ops.type_name, types))
    description = "; ".join(dict.fromkeys(matrix.describe(names) for matrix in matrices))
    rounded, note = {}, None
    for matrix, packed in zip(matrices, all_packed, strict=True):
        if packed.is_rounded and matrix.floats:
            rounded[matrix.floats.source] = packed.dtype
        if packed.why_unrounded:
            note = f"not rounded: {packed.why_unrounded}"
    op = family + matrices[0].suffix + ("Half" if ops.FLOAT16 in types else "")
    description += ", rounded" if any(packed.is_rounded for packed in all_packed) else ""
    return Form(op, attributes, roles, weights, description, note, rounded)
