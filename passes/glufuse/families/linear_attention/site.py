"""The site of a LinearAttention. Its fallback function calls the original ops."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from glufuse.families.linear_attention.plan import CHUNK_TOKENS, KIND, plan_recurrence, workspace
from glufuse.fusion.options import Options
from glufuse.fusion.site import ABSENT, Attribute, Inputs, NodeSpec, Pool, RoleSite, Shape
from glufuse.graph.body import Body, Reference, float_reference
from glufuse.graph.facts import Facts
from glufuse.graph.shapes.known import Array
from glufuse.weights.store import Store
from glufuse.workspace.plan import Plan

POOL = Pool(KIND, 2)
ROLES = ("query", "key", "value", "past_state", "decay", "beta")
# With these, `decay` and `beta` are the inputs of a LinearAttentionGate instead of its results.
GATE_ROLES = ("dt_bias", "decay_scale")


class Sizes(NamedTuple):
    query_heads: int
    key_heads: int
    heads: int  # of the values and of the state
    key_dim: int
    value_dim: int
    decays: int  # for each token
    betas: int

    @property
    def queries_per_state(self) -> int:
        return max(self.query_heads // self.heads, 1)


@dataclass(frozen=True, eq=False)
class Recurrence(RoleSite):
    inputs: Mapping[str, ir.Value]
    results: tuple[ir.Value, ...]
    dtype: ir.DataType
    sizes: Sizes
    update_rule: str
    scale: float

    @property
    def kind(self) -> str:
        return KIND

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return self.results

    def spec(self, store: Store) -> NodeSpec:
        has_past = "past_state" in self.inputs
        attributes: dict[str, Attribute] = {
            "q_num_heads": self.sizes.query_heads,
            "kv_num_heads": self.sizes.heads,
            "update_rule": self.update_rule,
            "scale": self.scale,
            "has_past": int(has_past),
            "applies_gates": int("dt_bias" in self.inputs),
        }
        roles = [*ROLES[:4], *(role for role in (*ROLES[4:], *GATE_ROLES) if role in self.inputs)]
        return NodeSpec(
            POOL, attributes, roles, {} if has_past else {"past_state": store.vector(ABSENT)}
        )

    @property
    def _planned(self) -> tuple[int, int, int]:
        return self.sizes.key_dim, self.sizes.value_dim, self.sizes.queries_per_state

    def plan(self, facts: Facts, options: Options) -> Plan:
        return plan_recurrence(self._request([None, *self._planned], options))

    @property
    def min_workspace(self) -> int:
        return workspace(*self._planned)

    def why_unprofitable(self, facts: Facts) -> str | None:
        if self.sizes.decays > self.sizes.heads:
            return "it has a decay for each value of a key, so it cannot go by chunks"
        is_small = min(self.sizes.key_dim, self.sizes.value_dim) < CHUNK_TOKENS
        return "its heads are too small to gain from chunks" if is_small else None

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        given = [inputs[role] if role in self.inputs else None for role in ROLES]
        if "dt_bias" in inputs:
            gates = [inputs.get(role) for role in ("decay", *GATE_ROLES, "beta")]
            given[4:] = op.contrib("LinearAttentionGate", gates, 1 + ("beta" in inputs))
        stated: dict[str, Any] = {name: Reference(name) for name in ("q_num_heads", "kv_num_heads")}
        stated |= {"update_rule": self.update_rule, "scale": float_reference("scale")}
        return op.contrib("LinearAttention", given, 2, **stated)

    def sample_shape(self, facts: Facts) -> Shape:
        return self.sizes

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        sizes, has_gates = self.sizes, "dt_bias" in self.inputs
        low, high = (-4, 2) if has_gates else (-0.5, 0)
        for rows in ((2, 1), (1, 2 * CHUNK_TOKENS + 3)):
            arrays = {
                "query": random.standard_normal((*rows, sizes.query_heads * sizes.key_dim)),
                # Longer keys would make the delta rule diverge.
                "key": random.uniform(-1, 1, (*rows, sizes.key_heads * sizes.key_dim))
                / sizes.key_dim**0.5,
                "value": random.standard_normal((*rows, sizes.heads * sizes.value_dim)),
                "past_state": random.standard_normal(
                    (rows[0], sizes.heads, sizes.key_dim, sizes.value_dim)
                ),
                "decay": random.uniform(low, high, (*rows, sizes.decays)),
                "beta": random.uniform(-3 if has_gates else 0, 1, (*rows, sizes.betas)),
                "dt_bias": random.standard_normal(sizes.decays),
                "decay_scale": random.uniform(-0.5, 0, sizes.decays),
            }
            yield {value: arrays[role] for role, value in self.inputs.items()}
