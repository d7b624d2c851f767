"""The family of normalizations that no projection takes in. It replaces GatedRMSNorm.

ONNX Runtime's kernel for that op is scalar code, so every site pays.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from glufuse.check.estimates import Estimate, wide
from glufuse.check.reference import Attributes
from glufuse.families.activation import reference as activations
from glufuse.families.activation import table
from glufuse.families.projection import reference as projections
from glufuse.fusion.family import Family
from glufuse.fusion.op_info import OpInfo, StockOp, unbounded_work
from glufuse.fusion.options import Options
from glufuse.fusion.search import Search, one_op_rule
from glufuse.fusion.site import (
    LONG_AXIS,
    Attribute,
    Inputs,
    NodeSpec,
    Pool,
    Shape,
    Site,
    draw_spread,
)
from glufuse.graph import ops
from glufuse.graph.body import Body, float_reference, number
from glufuse.graph.facts import Facts
from glufuse.graph.refusals import Code, Refusal, Refused
from glufuse.graph.shapes.known import Array
from glufuse.graph.shapes.other_ops import like_input
from glufuse.graph.stock_nodes import read_finite, read_inputs, require_attributes, require_float
from glufuse.weights.store import Store
from glufuse.workspace.plan import Bounds, Plan, PlanRequest, product

KIND = "Norm"
POOL = Pool("GatedRMSNorm", 2)
_OP = f"{ops.MICROSOFT}.GatedRMSNorm"
_ROLES = ("x", "scale", "gate")
_ACTIVATIONS = {"sigmoid": table.SIGMOID, "silu": table.SWISH, "swish": table.SWISH}


@dataclass(frozen=True, eq=False)
class GatedRmsNorm(Site):
    inputs: tuple[ir.Value, ...]
    result: ir.Value
    dtype: ir.DataType
    activation: table.Activation
    epsilon: float

    @property
    def kind(self) -> str:
        return KIND

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return self.inputs

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return (self.result,)

    def spec(self, store: Store) -> NodeSpec:
        attributes: dict[str, Attribute] = {"activation": self.activation.name, "alpha": number(1)}
        return NodeSpec(POOL, {**attributes, "epsilon": self.epsilon}, _ROLES)

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        return dict(zip(_ROLES, operands, strict=True))

    def needs_float32(self, facts: Facts) -> bool:
        return self.dtype != ops.FLOAT32

    def plan(self, facts: Facts, options: Options) -> Plan:
        return NormFamily().plan(self._request([None, None], options))

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        stated: dict[str, Any] = {"epsilon": float_reference("epsilon")}
        # Older versions of the op have no such attribute.
        if self.activation is table.SIGMOID:
            stated["activation"] = "sigmoid"
        return op.contrib("GatedRMSNorm", list(inputs.values()), 1, **stated)

    def sample_shape(self, facts: Facts) -> Shape:
        return (min(product(facts.shape(self.inputs[1]) or (None,)) or LONG_AXIS, LONG_AXIS),)

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        x, scale, gate = self.inputs
        rows = (3, 2 * shape[0])
        for arrays in draw_spread(random, {x: rows, gate: rows, scale: shape}):
            # Only small values show whether epsilon is right.
            arrays[x][0] *= 2.0**-12
            yield arrays


def _read(facts: Facts, node: ir.Node) -> GatedRmsNorm:
    inputs = tuple(map(facts.through_casts, read_inputs(node, _ROLES, _ROLES).values()))
    require_attributes(node, ["epsilon"], {"activation": _ACTIVATIONS})
    epsilon = read_finite(node, "epsilon", 1e-5)
    if epsilon < 0 or inputs[1] in inputs[::2]:
        raise Refused(Code.MALFORMED, "its epsilon is negative, or its scale is also its input")
    activation = _ACTIVATIONS[node.attributes.get_string("activation", "silu")]
    return GatedRmsNorm(
        inputs, node.outputs[0], require_float(facts, inputs[0]), activation, epsilon
    )


def _reference(a: Attributes, x: Array, scale: Array, gate: Array) -> Estimate:
    rule = projections.RULES["RMSNormalization"]
    (groups,) = rule(a, x.reshape(-1, scale.size), scale.ravel())
    curve = activations.RULES["Sigmoid" if a.get("activation") == "sigmoid" else "Swish"]
    result: Estimate = groups.moved(lambda v: v.reshape(x.shape)) * curve({}, wide(gate))
    return result


class NormFamily(Family):
    kinds = (KIND,)
    ops = dict.fromkeys(
        POOL.names,
        OpInfo(KIND, like_input, other_work=unbounded_work, row_inputs=lambda facts, node: (0, 2)),
    )
    reference = {_OP: _reference}  # noqa: RUF012
    stock_ops = {_OP: StockOp(KIND, lambda use: 0)}  # noqa: RUF012
    dtypes = ("float32", "float16")

    def match(self, search: Search) -> Iterator[Site | Refusal]:
        yield from search.walk({_OP: one_op_rule(KIND, _read)})

    def plan(self, request: PlanRequest) -> Plan:
        """A row is normalized where it lies, so no scratch is needed."""
        return Plan(1, "rows", product(request.shape[:-1]), 0, 0, 0)

    def bounds(self, request: PlanRequest) -> Bounds:
        return Bounds(0, 0)
