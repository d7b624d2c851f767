"""The site of a mixture of experts. Its fallback unpacks the weights and calls the original op."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from glufuse.families.activation import table
from glufuse.families.experts import strips
from glufuse.families.experts.plan import KIND, plan_experts
from glufuse.families.experts.stack import QuantizedStack, Stack
from glufuse.families.projection.plan import MIN_WORKSPACE
from glufuse.families.projection.site import ROW_SCALES, matrix_attributes, packed_spec
from glufuse.fusion.options import Options
from glufuse.fusion.probe import Probe
from glufuse.fusion.site import ABSENT, Attribute, Inputs, NodeSpec, Pool, RoleSite, Sample, Shape
from glufuse.graph import ops
from glufuse.graph.body import Body, Reference, float_reference, number
from glufuse.graph.facts import Facts
from glufuse.graph.shapes.known import Array
from glufuse.weights.layout import PANEL, round_up
from glufuse.weights.matrix import Matrix
from glufuse.weights.store import Store
from glufuse.weights.stored import Weight
from glufuse.workspace.plan import Plan

POOL = Pool(KIND, 4)
# The activations of the original ops, apart from SwiGLU, by their names in our table.
UNGATED = {
    "gelu": table.TANH_GELU.name,
    "identity": table.NO_ACTIVATION,
    "relu": table.RELU.name,
    "silu": table.SWISH.name,
}
# In a narrower expert, the padding of its panels takes longer than what is gained.
_MIN_SIDE, _MAX_PADDED_SHARE = 64, 1.2
# The check has at least this many tokens, and enough that each expert gets a few.
_MIN_SAMPLED_TOKENS, _SAMPLED_ROWS_PER_EXPERT = len(ROW_SCALES), 3


@dataclass(frozen=True, eq=False, kw_only=True)
class Experts(RoleSite):
    HAS_ROWS = True

    inputs: Mapping[str, ir.Value]  # x, router_logits, and perhaps router_weights
    result: ir.Value
    dtype: ir.DataType
    stacks: tuple[Stack, Stack]  # the up and the down matrices
    biases: tuple[Weight | None, Weight | None]
    experts: int
    k: int
    normalizes: int
    activation_type: str  # as the original op names it
    swiglu: Mapping[str, float]  # the original op's attributes for it
    # Whether the fallback asks for accuracy level 4. ONNX Runtime may round without being asked.
    states_level: bool = False
    rounds_more: bool = False

    @property
    def kind(self) -> str:
        return KIND

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return (self.result,)

    @property
    def matrices(self) -> Sequence[Matrix]:
        return self.stacks

    def _activation(self) -> dict[str, Attribute]:
        if self.activation_type in UNGATED:
            return {"activation": UNGATED[self.activation_type], "alpha": number(1)}
        alpha, beta = self.swiglu["activation_alpha"], self.swiglu["activation_beta"]
        limit = self.swiglu.get("swiglu_limit", math.inf)
        if limit == math.inf and beta == 0:
            return {"activation": table.SWISH.name, "alpha": number(alpha)}
        values = map(number, (alpha, limit, -limit, limit, beta))
        parameters = dict(zip(table.CLAMPED_SWISH.parameters, values, strict=True))
        return {"activation": table.CLAMPED_SWISH.name, **parameters}

    def spec(self, store: Store) -> NodeSpec:
        up = self.stacks[0]
        weighting = "softmax_of_chosen" if isinstance(up, QuantizedStack) else "softmax_of_all"
        attributes: dict[str, Attribute] = {
            "experts": self.experts,
            "k": self.k,
            "weighting": "given" if "router_weights" in self.inputs else weighting,
            "normalize_routing_weights": self.normalizes,
            "gated": int(up.is_gated),
            "format": up.format_name,
            "weight_type": int(self.dtype),
            **self.swiglu,
            **self._activation(),
        }
        weights, all_packed = {}, list(map(store.matrix, self.stacks))
        for index, (stack, bias) in enumerate(zip(self.stacks, self.biases, strict=True)):
            attributes |= matrix_attributes(stack, index)
            attributes[f"biased_{index}"] = int(bias is not None)
            packed_bias = stack.pack_bias(bias) if bias else ABSENT
            for part, tensor in {
                **all_packed[index].parts,
                "bias": store.vector(packed_bias),
            }.items():
                weights[f"{part}_{index}"] = tensor
        roles = [*self.inputs, *weights]
        return packed_spec(POOL, attributes, roles, weights, self.stacks, all_packed)

    def plan(self, facts: Facts, options: Options) -> Plan:
        return plan_experts(
            self._request([None, self.k, self.stacks[0].K, self.stacks[0].N], options)
        )

    @property
    def min_workspace(self) -> int:
        return MIN_WORKSPACE

    def why_unprofitable(self, facts: Facts) -> str | None:
        up = self.stacks[0]
        padded = round_up(up.K, PANEL) * round_up(up.N, PANEL)
        is_narrow = min(up.K, up.N) < _MIN_SIDE or padded > _MAX_PADDED_SHARE * up.K * up.N
        return "its experts are too narrow to get faster" if is_narrow else None

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        stated: dict[str, Any] = {
            name: Reference(name) for name in ("k", "normalize_routing_weights")
        }
        stated |= {name: float_reference(name) for name in self.swiglu}
        stated |= {"activation_type": self.activation_type} | (
            {"swiglu_fusion": 1} if self.swiglu else {}
        )
        given: list[ir.Value | None] = [inputs["x"], inputs["router_logits"]]
        zero_points: list[ir.Value | None] = []
        for index, stack in enumerate(self.stacks):
            *parts, bias = (value for role, value in inputs.items() if role.endswith(f"_{index}"))
            unpacked = stack.unpack(op, parts, index)
            given += [
                *unpacked[:2],
                stack.unpack_bias(op, bias, index) if self.biases[index] else None,
            ]
            zero_points += unpacked[2:] or [None]
        up = self.stacks[0]
        if not isinstance(up, QuantizedStack):
            return op.contrib("MoE", given, 1, **stated)
        stated["expert_weight_bits"] = Reference("bits_0")
        stated |= {"block_size": Reference("block_size_0")} if up.block_size else {}
        stated |= {"accuracy_level": Reference("accuracy_level")} if self.states_level else {}
        # The gaps are for a third matrix, which ONNX Runtime does not take on a CPU.
        given += [None, None, None, *zero_points, None, inputs.get("router_weights")]
        return op.contrib("QMoE", given, 1, **stated)

    @property
    def arithmetic(self) -> Mapping[str, int]:
        return {"accuracy_level": ops.INTEGER_ACCURACY_LEVEL if self.stacks[0].row_group else 0}

    def strips(self, spec: NodeSpec, probe: Probe) -> list[Sample]:
        samples = []
        for strip in strips.in_strips(spec, probe):
            site = dataclasses.replace(self, experts=strip.experts, k=strip.k)
            samples.append(Sample(site, strip.spec, strip.probe))
        return samples

    def sample_shape(self, facts: Facts) -> Shape:
        return (self.stacks[0].K,)

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        tokens = max(_MIN_SAMPLED_TOKENS, _SAMPLED_ROWS_PER_EXPERT * self.experts // self.k)
        # Logits in steps of a half have many ties. Each expert comes first for some token.
        logits = np.round(2 * random.standard_normal((tokens, self.experts)).clip(-2, 2)) / 2
        for expert in range(self.experts):
            logits[expert % tokens, expert] = 2.5
        arrays = {
            "x": np.resize(ROW_SCALES, (tokens, 1)) * random.standard_normal((tokens, *shape)),
            "router_logits": logits,
            "router_weights": random.uniform(0.1, 1, logits.shape),
        }
        yield {value: arrays[role] for role, value in self.inputs.items()}
