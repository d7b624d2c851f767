"""What Linear and the MLPs share: projections, a residual after them, and normalizations."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.families.activation.site import ActivationSite, epilogue_attributes
from glufuse.families.projection import costs
from glufuse.families.projection.plan import MIN_WORKSPACE, plan_product
from glufuse.fusion.options import Options
from glufuse.fusion.site import ABSENT, Attribute, Inputs, NodeSpec, Pool, Shape, Site, upper_bounds
from glufuse.graph import ops
from glufuse.graph.body import Body, number
from glufuse.graph.facts import Facts
from glufuse.graph.shapes.known import Array
from glufuse.weights.affine import AffineMap
from glufuse.weights.dequantized import Dequantized
from glufuse.weights.layout import GROUP
from glufuse.weights.matrix import Matrix
from glufuse.weights.store import Packed, Store
from glufuse.workspace.plan import Plan, product

# The check's sample rows have these scales. However large the weights are, some rows then fall
# where the activation is not linear.
ROW_SCALES = 2.0 ** np.array([0, *range(-12, 14)])


@dataclass(frozen=True, eq=False)
class Normalization:
    """output = input / sqrt(mean(input^2) + epsilon) * weights, along the last axis

    With a bias it is a layer normalization: it subtracts the mean first, and adds the bias last.
    """

    input: ir.Value
    output: ir.Value
    weights: Array
    epsilon: float
    bias: Array | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class ProjectionSite(Site):
    HAS_ROWS = True

    projections: tuple[AffineMap, ...]
    results: tuple[ir.Value, ...]
    dtype: ir.DataType
    activation: ActivationSite | None = None
    normalization: Normalization | None = None
    residual: ir.Value | None = None
    output_normalization: Normalization | None = None  # a layer normalization, after the residual
    note: str | None = None  # for the report
    rounds_more: bool = False

    @property
    @abstractmethod
    def pool(self) -> Pool: ...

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

    def spec(self, store: Store) -> NodeSpec:
        norm = self.normalization
        attributes: dict[str, Attribute] = {
            "matrices": len(self.projections),
            "normalizes": 0 if norm is None else 1 + (norm.bias is not None),
            "epsilon": number(norm.epsilon if norm else 0),
            "weight_type": int(self.dtype),
        }
        weights = {"norm_weights": store.vector(norm.weights if norm else ABSENT)}
        roles = ["x", "norm_weights"]
        if self.has_epilogue:
            attributes |= epilogue_attributes(self.activation)
            attributes["adds_residual"] = int(self.residual is not None)
            roles.append("residual")
            if self.residual is None:
                weights["residual"] = store.vector(ABSENT)
        all_packed = list(map(store.matrix, self.matrices))
        for index, (projection, packed) in enumerate(
            zip(self.projections, all_packed, strict=True)
        ):
            attributes |= matrix_attributes(projection.matrix, index)
            attributes[f"scale_{index}"] = number(projection.scale)
            attributes[f"biased_{index}"] = int(projection.bias is not None)
            bias = store.vector(ABSENT if projection.bias is None else projection.bias)
            for part, tensor in {**packed.parts, "bias": bias}.items():
                roles.append(f"{part}_{index}")
                weights[roles[-1]] = tensor
        last = {"norm_bias": norm.bias if norm else None}
        if after := self.output_normalization:
            attributes |= {"normalizes_output": 1, "output_epsilon": number(after.epsilon)}
            last |= {"output_norm_weights": after.weights, "output_norm_bias": after.bias}
        for role, vector in last.items():
            if vector is not None:
                roles.append(role)
                weights[role] = store.vector(vector)
        attributes["format"] = self.matrices[0].format_name
        spec = packed_spec(self.pool, attributes, roles, weights, self.matrices, all_packed)
        return dataclasses.replace(spec, note=spec.note or self.note)

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        return dict(zip(("x", "residual"), operands, strict=False))

    def needs_float32(self, facts: Facts) -> bool:
        return self.dtype != ops.FLOAT32

    def why_unprofitable(self, facts: Facts) -> str | None:
        # A DequantizeLinear has no accuracy level, so only a fused node can give it one.
        if self.rounds_more and isinstance(self.matrices[0], Dequantized):
            return None
        widths = []  # the width of each elementwise node that ONNX Runtime would run
        for projection in self.projections:
            if projection.bias is not None:
                widths.append(projection.matrix.N)
        first_N, last_N = self.matrices[0].N, self.matrices[-1].N
        if self.residual is not None:
            widths.append(last_N)
        columns = 0
        if self.activation:
            widths += [first_N] * (1 + self.activation.has_value)
            columns += 0 if self.activation.function.is_cheap else first_N
        if not self.has_epilogue:
            # Unfused, each projection of a group would read the input again.
            columns += sum(matrix.N for matrix in self.matrices)
        sizes = facts.shape(self.x)
        rows = None if sizes is None else product(sizes[:-1])
        nodes = len(widths) + sum(map(bool, (self.normalization, self.output_normalization)))
        return costs.why_slower(
            self.matrices, rows, columns + sum(widths), nodes, facts.stored_size
        )

    @property
    def min_workspace(self) -> int:
        return MIN_WORKSPACE

    def _rows(self, facts: Facts, options: Options) -> int | None:
        shape = upper_bounds(facts, self.x, options)
        return None if shape is None else product(shape[:-1])

    def _plan_products(self, shape: Sequence[int | None], options: Options) -> Plan:
        """Only 8-bit rows with one scale for each GROUP values are planned as integer rows.

        Rows in smaller groups need more room, so they are given as much as float rows.
        """
        is_compact = all(matrix.row_group == GROUP for matrix in self.matrices)
        return plan_product(self._request(shape, options, integer=is_compact))

    def _record_input(self, op: Body, inputs: Inputs) -> ir.Value:
        if self.normalization is None:
            return inputs["x"]
        x, weights = inputs["x"], inputs["norm_weights"]
        if self.normalization.bias is None:
            return op.normalize(x, weights, op.parameter("epsilon"))
        return op.normalize_layer(x, weights, inputs["norm_bias"], op.parameter("epsilon"))

    def _record_projection(self, op: Body, x: ir.Value, inputs: Inputs, index: int) -> ir.Value:
        *parts, bias = (value for role, value in inputs.items() if role.endswith(f"_{index}"))
        projection = self.projections[index]
        result = projection.matrix.multiply(op, x, parts, index)
        if projection.scale != 1:
            result = op.Mul(result, op.parameter(f"scale_{index}"))
        return result if projection.bias is None else op.Add(result, bias)

    def _record_activation(self, op: Body, *gate_and_value: ir.Value) -> ir.Value:
        if self.activation is None:
            return gate_and_value[0]
        return self.activation.function.record(op, *gate_and_value)

    def _record_output(self, op: Body, result: ir.Value, inputs: Inputs) -> ir.Value:
        """Records the residual, and the normalization after it."""
        if self.residual is not None:
            result = op.Add(result, inputs["residual"])
        if self.output_normalization is None:
            return result
        weights, bias = inputs["output_norm_weights"], inputs["output_norm_bias"]
        return op.normalize_layer(result, weights, bias, op.parameter("output_epsilon"))

    def exact_constants(self, facts: Facts) -> Mapping[ir.Value, float]:
        return self.activation.exact_constants(facts) if self.activation else {}

    def sample_shape(self, facts: Facts) -> Shape:
        sizes = facts.shape(self.x)
        rank = 2 if sizes is None else len(sizes)
        return (*[1] * (rank - 2), len(ROW_SCALES), self.matrices[0].K)[-rank:]

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        spread = ROW_SCALES[:, None] if len(shape) > 1 else 1
        arrays = {self.x: spread * random.standard_normal(shape)}
        if self.residual and self.residual is not self.x:
            # The residual is large enough for the check to notice if it is lost, and too small to
            # hide the product in its rounding error.
            values = random.standard_normal((*shape[:-1], self.matrices[-1].N))
            arrays[self.residual] = spread * values / 16
        yield arrays


def matrix_attributes(matrix: Matrix, index: int) -> dict[str, Attribute]:
    """Returns the attributes that describe a fused node's matrix number `index`.

    K and N are stated twice: the kernel and MatMulNBits read integers, but a function body can only
    compute with a tensor.
    """
    shape = np.array([matrix.K, matrix.N], np.int64)
    sizes = {f"K_{index}": matrix.K, f"N_{index}": matrix.N}
    return {**sizes, f"shape_{index}": shape, **matrix.attributes(index)}


def packed_spec(
    pool: Pool,
    attributes: dict[str, Attribute],
    roles: Sequence[str],
    weights: dict[str, ir.TensorProtocol],
    matrices: Sequence[Matrix],
    all_packed: Sequence[Packed],
) -> NodeSpec:
    types = dict.fromkeys(packed.dtype for packed in all_packed)
    names = " and ".join(map(ops.type_name, types))
    description = "; ".join(dict.fromkeys(matrix.describe(names) for matrix in matrices))
    rounded, note = {}, None
    for matrix, packed in zip(matrices, all_packed, strict=True):
        if packed.is_rounded and matrix.floats:
            rounded[matrix.floats.source] = packed.dtype
        if packed.why_unrounded:
            note = f"not rounded: {packed.why_unrounded}"
    description += ", rounded" if any(packed.is_rounded for packed in all_packed) else ""
    return NodeSpec(pool, attributes, roles, weights, description, note, rounded)
