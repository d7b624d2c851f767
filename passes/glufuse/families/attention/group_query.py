"""The site for ONNX Runtime's GroupQueryAttention. Its fallback function calls that same op."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.families.attention.site import SAMPLED_LENGTHS, AttentionSite
from glufuse.fusion.site import Inputs, NodeSpec, Shape
from glufuse.graph import ops
from glufuse.graph.body import Body, Reference
from glufuse.graph.facts import Facts
from glufuse.graph.shapes.known import Array
from glufuse.weights.store import Store

ROLES = ("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length")
ROTARY_ROLES = ("cos_cache", "sin_cache")


def op_type(*, is_packed: bool, is_rotary: bool, is_half: bool) -> str:
    name = "PackedGroupQueryAttention" if is_packed else "GroupQueryAttention"
    return name + ("Rotary" if is_rotary else "") + ("Half" if is_half else "")


@dataclass(frozen=True, eq=False)
class GroupQuery(AttentionSite):
    inputs: Mapping[str, ir.Value]
    result: ir.Value
    presents: tuple[ir.Value, ...]
    dtype: ir.DataType
    head_dim: int
    integers: Mapping[str, int]  # the node's integer attributes
    floats: Mapping[str, float]  # the node's float attributes

    @property
    def by_role(self) -> Mapping[str, ir.Value]:
        return self.inputs

    @property
    def head_dims(self) -> Sequence[int]:
        return self.head_dim, self.head_dim

    @property
    def unwidened(self) -> Collection[ir.Value]:
        """With a float16 cache, all operands and outputs stay in float16.

        ONNX Runtime has a float16 kernel for the original, which rounds all of them too.
        """
        return (*self.operands, *self.outputs) if self.has_16_bit_cache else ()

    @property
    def arithmetic(self) -> Mapping[str, int]:
        return {"is_float16": int(self.has_16_bit_cache)}

    def spec(self, store: Store) -> NodeSpec:
        name = op_type(
            is_packed="key" not in self.inputs,
            is_rotary="cos_cache" in self.inputs,
            is_half=self.has_16_bit_cache,
        )
        return NodeSpec(name, {**self.integers, **self.floats}, list(self.inputs))

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        return dict(zip(self.inputs, operands, strict=True))

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        is_rotary = "cos_cache" in inputs
        references = {name: Reference(name) for name in self.integers}
        references |= {name: Reference(name, ir.AttributeType.FLOAT) for name in self.floats}
        return op.op_multi_out(
            "GroupQueryAttention",
            [inputs.get(role) for role in (*ROLES, *(ROTARY_ROLES if is_rotary else ()))],
            {"do_rotary": int(is_rotary), **op.resolve(references)},
            num_outputs=3,
            domain=ops.MICROSOFT,
        )

    def sample_shape(self, facts: Facts) -> Shape:
        """Returns head_dim and the number of pairs that the rotary embedding rotates."""
        table = facts.shape(self.inputs["cos_cache"]) if "cos_cache" in self.inputs else None
        return self.head_dim, min((table or (None,))[-1] or self.head_dim, self.head_dim // 2)

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        (one, cached), (prompt, total) = SAMPLED_LENGTHS
        for queries, lengths in ((one, [cached, 70]), (prompt, [20, prompt]), (prompt, [total])):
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
        heads += 0 if "key" in self.inputs else 2 * kv_heads
        rows, capacity = (len(lengths), queries), max(lengths) + 3
        shapes: dict[str, Shape] = {"query": (*rows, heads * head_dim)}
        for role in ("key", "value"):
            shapes[role] = (*rows, kv_heads * head_dim)
            shapes[f"past_{role}"] = (len(lengths), kv_heads, capacity, head_dim)
        angles = random.uniform(-np.pi, np.pi, (capacity, pairs))
        return {
            **{role: random.standard_normal(shape) for role, shape in shapes.items()},
            "seqlens_k": np.array(lengths, np.int32) - 1,
            "total_sequence_length": np.array(max(lengths), np.int32),
            "cos_cache": np.cos(angles),
            "sin_cache": np.sin(angles),
        }
