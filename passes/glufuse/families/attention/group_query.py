"""The site for ONNX Runtime's GroupQueryAttention. Its fallback function calls that same op."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from glufuse.families.attention.plan import staging_workspace
from glufuse.families.attention.site import SAMPLED_LENGTHS, AttentionSite
from glufuse.fusion.options import Options
from glufuse.fusion.probe import Probe
from glufuse.fusion.site import Attribute, Inputs, NodeSpec, Pool, Sample, Shape
from glufuse.graph.body import Body, Reference, float_reference, number
from glufuse.graph.facts import Facts
from glufuse.graph.shapes.known import Array
from glufuse.weights.store import Store
from glufuse.workspace.plan import Plan

POOL = Pool("GroupQueryAttention", 6)
MAX_NORMALIZED_HEAD_DIM = 1024
# The first inputs of the original op.
STOCK_ROLES = (
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"),
    *("cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink"),
)
NORM_ROLES = ("q_norm_weight", "k_norm_weight")
# The fused node has the inputs that are never absent first, and then the others in the same order.
_REQUIRED_ROLES = ("query", *STOCK_ROLES[3:7])
# An attribute has_<role> says whether the node has each of these, with the input that goes with it.
_OPTIONAL_ROLES = (
    "key",
    "cos_cache",
    "position_ids",
    "attention_bias",
    "head_sink",
    "q_norm_weight",
)
_ALWAYS_FLOAT32 = ("attention_bias", "head_sink")
# Older versions of ONNX Runtime lack these attributes, so the fallback has only those that are set.
_FLAGS = ("smooth_softmax", "sliding_window_cache")
# The check narrows a longer window of a sliding cache to this, since the cache must hold it.
_MAX_SAMPLED_WINDOW = 100


class HeadNorm(NamedTuple):
    """An RMS normalization of each head."""

    weights: Array
    epsilon: float


@dataclass(frozen=True, eq=False)
class GroupQuery(AttentionSite):
    inputs: Mapping[str, ir.Value]
    result: ir.Value
    presents: tuple[ir.Value, ...]
    dtype: ir.DataType
    head_dim: int
    integers: Mapping[str, int]  # the node's integer attributes
    floats: Mapping[str, float]  # the node's float attributes
    norms: tuple[HeadNorm, ...] = ()  # those of the queries and of the keys, or none
    targets: Mapping[ir.Node, Shape] = field(default_factory=dict)  # of the Reshapes around those
    original_runs: bool = True

    @property
    def by_role(self) -> Mapping[str, ir.Value]:
        return self.inputs

    @property
    def head_dims(self) -> Sequence[int]:
        return self.head_dim, self.head_dim

    @property
    def unwidened(self) -> Collection[ir.Value]:
        """With a float16 cache, the heads and the outputs stay in float16.

        ONNX Runtime has a float16 kernel for the original, which rounds all of them too.
        """
        heads = (value for role, value in self.inputs.items() if role not in _ALWAYS_FLOAT32)
        return (*heads, *self.outputs) if self.has_16_bit_cache else ()

    @property
    def arithmetic(self) -> Mapping[str, int]:
        return {"is_float16": int(self.has_16_bit_cache)}

    def spec(self, store: Store) -> NodeSpec:
        attributes: dict[str, Attribute] = {
            **self.integers,
            **self.floats,
            "head_dim": self.head_dim,
        }
        weights = {}
        for role, norm, heads in zip(
            NORM_ROLES, self.norms, ("num_heads", "kv_num_heads"), strict=False
        ):
            weights[role] = store.vector(norm.weights)
            attributes[f"{role[0]}_norm_epsilon"] = number(norm.epsilon)
            attributes[f"{role[0]}_heads_shape"] = np.array(
                [0, 0, self.integers[heads], self.head_dim], np.int64
            )
            attributes[f"{role[0]}_shape"] = np.array(
                [0, 0, self.integers[heads] * self.head_dim], np.int64
            )
        roles = list(dict.fromkeys([*_REQUIRED_ROLES, *self.inputs, *weights]))
        attributes |= {f"has_{role}": int(role in roles) for role in _OPTIONAL_ROLES}
        return NodeSpec(POOL, attributes, roles, weights)

    def plan(self, facts: Facts, options: Options) -> Plan:
        plan = super().plan(facts, options)
        if not self.integers["sliding_window_cache"]:
            return plan
        window, kv_heads = self.integers["local_window_size"], self.integers["kv_num_heads"]
        shared = plan.attributes["shared_workspace_bytes"] + staging_workspace(
            window, kv_heads * self.head_dim
        )
        return replace(plan, attributes={"shared_workspace_bytes": shared})

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        return dict(zip(self.inputs, operands, strict=True))

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        given = {**inputs, **(_record_norms(op, inputs) if self.norms else {})}
        for role in _ALWAYS_FLOAT32:
            if role in given and self.has_16_bit_cache:
                given[role] = op.Cast(given[role], to=Reference("T"))
        stated: dict[str, Any] = {"do_rotary": int("cos_cache" in inputs)}
        for name, value in self.integers.items():
            if value or name not in _FLAGS:
                stated[name] = Reference(name)
        stated |= {name: float_reference(name) for name in self.floats}
        return op.contrib("GroupQueryAttention", list(map(given.get, STOCK_ROLES)), 3, **stated)

    def sample_target(self, node: ir.Node) -> Shape | None:
        return self.targets.get(node)

    def shortened(self, spec: NodeSpec, probe: Probe) -> Sample:
        window, name = self.integers["local_window_size"], "local_window_size"
        *earlier, last = probe.steps
        agrees = spec.attributes[name] == dict(last.attributes).get(name) == window
        if not self.integers["sliding_window_cache"] or window <= _MAX_SAMPLED_WINDOW or not agrees:
            return Sample(self, spec, probe)
        short = {name: _MAX_SAMPLED_WINDOW}
        last = replace(last, attributes=tuple((dict(last.attributes) | short).items()))
        return Sample(
            replace(self, integers={**self.integers, **short}),
            replace(spec, attributes={**spec.attributes, **short}),
            replace(probe, steps=(*earlier, last)),
        )

    def sample_shape(self, facts: Facts) -> Shape:
        """Returns head_dim and the number of pairs that the rotary embedding rotates."""
        table = facts.shape(self.inputs["cos_cache"]) if "cos_cache" in self.inputs else None
        return self.head_dim, min((table or (None,))[-1] or self.head_dim, self.head_dim // 2)

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        (one, cached), (prompt, total) = SAMPLED_LENGTHS
        # ONNX Runtime takes no padded prompt into a sliding cache.
        shortest = prompt if self.integers["sliding_window_cache"] else 20
        for queries, lengths in (
            (one, [cached, 70]),
            (prompt, [shortest, prompt]),
            (prompt, [total]),
        ):
            arrays = self._draw(random, shape[0], shape[1], queries, lengths)
            yield {value: arrays[role] for role, value in self.inputs.items()}

    def _draw(
        self,
        random: np.random.Generator,
        head_dim: int,
        pairs: int,
        queries: int,
        lengths: list[int],
    ) -> dict[str, Array]:
        heads, kv_heads = self.integers["num_heads"], self.integers["kv_num_heads"]
        rows, total = (len(lengths), queries), max(lengths)
        is_sliding = self.integers["sliding_window_cache"]
        capacity = (self.integers["local_window_size"] if is_sliding else total) + 3
        width = (heads if "key" in self.inputs else heads + 2 * kv_heads) * head_dim
        shapes: dict[str, Shape] = {"query": (*rows, width), "head_sink": (heads,)}
        shapes["attention_bias"] = (len(lengths), heads, queries, total)
        for role in ("key", "value"):
            shapes[role] = (*rows, kv_heads * head_dim)
            shapes[f"past_{role}"] = (len(lengths), kv_heads, capacity, head_dim)
        angles = random.uniform(-np.pi, np.pi, (total + 3 + queries, pairs))
        return {
            **{
                role: random.standard_normal(shapes[role]) for role in shapes if role in self.inputs
            },
            "seqlens_k": np.array(lengths, np.int32) - 1,
            "total_sequence_length": np.array(total, np.int32),
            "cos_cache": np.cos(angles),
            "sin_cache": np.sin(angles),
            "position_ids": random.integers(0, total, rows, np.int64),
        }


def _record_norms(op: Body, inputs: Inputs) -> dict[str, ir.Value]:
    """Records the normalized queries and keys. Packed ones are split first, with their values."""
    heads = dict(inputs)
    if "key" not in heads:
        query_end, key_width = (op.entry(op.parameter(f"{x}_shape"), 2) for x in "qk")
        key_end = op.Add(query_end, key_width)
        bounds = [op.integers([0]), query_end, key_end, op.Add(key_end, key_width)]
        for index, role in enumerate(STOCK_ROLES[:3]):
            heads[role] = op.Slice(inputs["query"], *bounds[index : index + 2], op.integers([2]))
    for role, x in (("query", "q"), ("key", "k")):
        by_head = op.Reshape(heads[role], op.parameter(f"{x}_heads_shape"))
        by_head = op.normalize(
            by_head, inputs[f"{x}_norm_weight"], op.parameter(f"{x}_norm_epsilon")
        )
        heads[role] = op.Reshape(by_head, op.parameter(f"{x}_shape"))
    return heads
