"""The site for scaled dot-product attention, whichever ops the model uses to compute it."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from glufuse.families.attention import fallback
from glufuse.families.attention.fallback import Causal, Guard
from glufuse.families.attention.heads import BATCH, HEAD, POSITION, REPEAT, Heads, swapped_axes
from glufuse.families.attention.plan import KIND
from glufuse.families.attention.site import SAMPLED_LENGTHS, AttentionSite
from glufuse.fusion.site import Attribute, Inputs, NodeSpec, Pool, Shape
from glufuse.graph.body import Body, number
from glufuse.graph.facts import Facts
from glufuse.graph.shapes.known import Array, Sizes
from glufuse.weights.store import Store

HEAD_ROLES, PAST_ROLES = ("query", "key", "value"), ("past_key", "past_value")
POOL = Pool(KIND, 8)
# These placeholders stand for absent masks, so that the other inputs keep their positions.
_NO_MASKS = {"bias": number(0), "keep": np.array(True), "mask": number(0)}


class MaskEncoding(enum.Enum):
    """How the model encodes a mask, which decides how it is converted for the fused node."""

    AS_IT_IS = enum.auto()
    INVERTED = enum.auto()  # booleans in which True hides a key
    LOWEST_HIDES = enum.auto()  # float16's lowest number stands for minus infinity
    PADDING = enum.auto()  # integers with no head axis; `fill` is added where they are <= 0


@dataclass(frozen=True, eq=False)
class Mask:
    value: ir.Value
    sizes: Sizes
    encoding: MaskEncoding = MaskEncoding.AS_IT_IS


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(AttentionSite):
    """Computes softmax(where(keep, cap(scale Q K^T) + bias_scale bias, fill) + mask) V.

    docs/ops.md describes each input and attribute.
    """

    heads: Mapping[str, Heads]  # by role
    # The result. Its `axes` are the `perm` of the Transpose that produces it.
    output_heads: Heads
    presents: tuple[ir.Value, ...] = ()
    dtype: ir.DataType
    masks: Mapping[str, Mask] = field(default_factory=dict)
    scale: float
    softcap: float = 0.0
    fill: float = 0.0
    bias_scale: float = 1.0
    # The number of query heads for each KV head. With 0 it is found at run time.
    repeats: int = 1
    causal: Causal = Causal.NO
    guard: Guard = Guard.NONE
    input_bias: ir.Value | None = None  # the biases of Q, K and V, concatenated
    # Whether the original node may fix the numbers of heads in its attributes.
    has_fixed_heads: bool = False
    # The values inside the site whose shapes can be computed from those of the operands.
    inner: Collection[ir.Value] = ()
    # Whether the site absorbed an Expand that may broadcast a single key or value position.
    expands_keys: bool = False

    @property
    def result(self) -> ir.Value:  # type: ignore[override]
        return self.output_heads.value

    @property
    def by_role(self) -> Mapping[str, ir.Value]:
        values = {role: heads.value for role, heads in self.heads.items()}
        values |= {role: mask.value for role, mask in self.masks.items()}
        return values | ({"input_bias": self.input_bias} if self.input_bias else {})

    @property
    def head_dims(self) -> Sequence[int]:
        return self.heads["key"].head_dim, self.heads["value"].head_dim

    @property
    def _is_half(self) -> bool:
        """Whether the fused node keeps its KV cache in float16.

        It cannot with an input bias, since the original then attends to keys before it rounds them.
        """
        return self.has_16_bit_cache and "past_key" in self.heads and not self.input_bias

    @property
    def unwidened(self) -> Collection[ir.Value]:
        if not self._is_half:
            return ()
        return (*(self.heads[role].value for role in PAST_ROLES), *self.presents)

    @property
    def measured(self) -> Collection[ir.Value]:
        return self.inner

    def measure(self, op: Body, value: ir.Value) -> ir.Value:
        role = next(role for role, heads in self.heads.items() if value in heads.groups)
        heads, past = self.heads[role], self.heads.get(f"past_{role}")
        # `groups` is in graph order, so `value` includes the past if a present is in `earlier`.
        earlier = list(heads.groups)[: list(heads.groups).index(value) + 1]
        sizes = []
        for group in heads.groups[value]:
            size = op.integers([heads.repeats if REPEAT in group else 1])
            for axis in group:
                if axis == REPEAT:
                    continue
                length = heads.measure(op, axis)
                if past and axis == POSITION and not set(earlier).isdisjoint(self.presents):
                    length = op.Add(length, past.measure(op, axis))
                size = op.Mul(size, length)
            sizes.append(size)
        return op.Concat(*sizes, axis=0)

    # The node

    def spec(self, store: Store) -> NodeSpec:
        rank, merges = self.output_heads.rank, self.output_heads.is_merged
        repeated = np.ones(rank, np.int64)
        repeated[-3:-2] = self.repeats or 1
        hidden_size = (self.output_heads.sizes[HEAD] or 0) * self.head_dims[1] if merges else 0
        numbers = {"scale": self.scale, "softcap": self.softcap or 1, "fill": self.fill}
        attributes: dict[str, Attribute] = {
            **{f"{role}_axes": self.heads[role].node_axes for role in HEAD_ROLES},
            **{
                f"{role}_shape": np.array(self.heads[role].split_shape, np.int64)
                for role in HEAD_ROLES
            },
            "output_axes": self.output_heads.axes,
            "swapped_axes": swapped_axes(rank),
            "merges_heads": int(merges),
            "output_shape": np.array([0, 0, hidden_size] if merges else [0] * rank, np.int64),
            "repeats": self.repeats,
            "repeated_sizes": repeated,
            **{f"has_{role}": int(role in self.masks) for role in _NO_MASKS},
            "has_cache": int(bool(self.presents)),
            "is_capped": int(self.softcap > 0),
            "causal": int(self.causal),
            "guard": int(self.guard),
            **{name: number(value) for name, value in numbers.items()},
        }
        if self.bias_scale != 1:
            attributes |= {"scales_bias": 1, "bias_scale": number(self.bias_scale)}
        absent = {role: store.vector(x) for role, x in _NO_MASKS.items() if role not in self.masks}
        roles = [*HEAD_ROLES, *_NO_MASKS, *(PAST_ROLES if self.presents else ())]
        return NodeSpec(POOL, attributes, roles, absent)

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        inputs = dict(zip(self.by_role, operands, strict=True))
        if bias := inputs.get("input_bias"):
            for role, bounds in self._biased_columns().items():
                part = op.Slice(bias, *(op.integers([bound]) for bound in bounds))
                inputs[role] = op.Add(inputs[role], part)
        for role, heads in self.heads.items():
            inputs[role] = heads.connect(op, inputs[role])
        for role, mask in self.masks.items():
            inputs[role] = self._convert_mask(op, mask, inputs[role])
        if self.presents and "past_key" not in self.heads:
            for role in ("key", "value"):
                axes = self.heads[role].node_axes
                split = op.Reshape(inputs[role], op.integers(self.heads[role].split_shape))
                empty = op.Slice(split, *map(op.integers, ([0], [0], [axes[POSITION]])))
                inputs[f"past_{role}"] = op.Transpose(empty, perm=axes)
        return inputs

    def _biased_columns(self) -> dict[str, tuple[int, int]]:
        """Returns the range of `input_bias` to add to each input whose heads are merged.

        Keys and values that arrive split into heads already include their bias.
        """
        columns, start = {}, 0
        for role in HEAD_ROLES:
            heads = self.heads[role]
            end = start + (heads.sizes[HEAD] or 0) * heads.head_dim
            if heads.is_merged:
                columns[role] = start, end
            start = end
        return columns

    def _convert_mask(self, op: Body, mask: Mask, value: ir.Value) -> ir.Value:
        if mask.encoding is MaskEncoding.INVERTED:
            return op.Not(value)
        if mask.encoding is MaskEncoding.LOWEST_HIDES:
            is_hidden = op.LessOrEqual(value, op.number(float(np.finfo(np.float16).min)))
            return op.Where(is_hidden, op.number(-math.inf), value)
        if mask.encoding is MaskEncoding.PADDING:
            is_visible = op.Greater(op.widen(value), op.number(0))
            added = op.Where(is_visible, op.number(0), op.number(self.fill))
            return op.along("Unsqueeze", added, [1, 2][: 4 - len(mask.sizes)])
        return value

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        axes = {role: self.heads[role].node_axes for role in HEAD_ROLES}
        axes["output"] = self.output_heads.axes
        ends = {**self.heads, "output": self.output_heads}
        steps = fallback.Steps(
            merged=[role for role in axes if ends[role].is_merged],
            transposed=[role for role, order in axes.items() if list(order) != sorted(order)],
            masks=self.masks.keys(),
            is_half=self._is_half,
            is_capped=self.softcap > 0,
            scales_bias=self.bias_scale != 1,
            expands_keys=self.expands_keys,
            repeats=self.repeats,
            causal=self.causal,
            guard=self.guard,
        )
        return fallback.record(op, inputs, steps)

    def why_unprofitable(self, facts: Facts) -> str | None:
        for role, heads in self.heads.items():
            if not heads.is_in_place:
                return f"its {role} is held transposed, and would have to be copied"
        if self.heads["query"].sizes[-1] == 1:
            return "its heads have a head_dim of 1, so there is no product to gain on"
        return None

    # The check

    def sample_shape(self, facts: Facts) -> Shape:
        """Returns all operands' sample shapes in one tuple. The samples depend on nothing else."""
        shapes = self._sample_shapes(*SAMPLED_LENGTHS[-1]).values()
        return tuple(size for shape in shapes for size in (*shape, 0))

    def sample_heads(self, kv_heads: int) -> tuple[int, int]:
        """Returns the numbers of query heads and KV heads for the check's samples.

        The given `kv_heads` is used unless the original node fixes that number.
        """
        key = self.heads["key"]
        if self.has_fixed_heads:
            kv_heads = key.sizes[HEAD] or 0
        return kv_heads * (self.repeats or 2 * key.repeats), kv_heads

    def _sample_sizes(self, role: str, queries: int = -1, keys: int = -1) -> Sequence[int]:
        """Returns [batch, heads, positions, head_dim] for the sample of one role.

        If any input has a batch or a head count of 1, all samples do, since the original nodes may
        not broadcast that axis.
        """
        batch = 1 if any(heads.is_one(BATCH) for heads in self.heads.values()) else 2
        has_one = any(heads.is_one(HEAD) for heads in self.heads.values())
        query_heads, kv_heads = self.sample_heads(1 if has_one else 2)
        head_dim = self.head_dims[0 if role.endswith(("query", "key")) else 1]
        if role in ("query", "result"):
            return batch, query_heads, queries, head_dim
        return batch, kv_heads, keys, head_dim

    def _sample_shapes(self, queries: int, keys: int) -> dict[str, Shape]:
        query, key, value = (self.heads[role] for role in HEAD_ROLES)
        queries = 1 if query.is_one(POSITION) else queries
        has_past = "past_key" in self.heads
        is_square = self.causal is Causal.AT_THE_END or query.value in (key.value, value.value)
        new_keys = queries if has_past or is_square else keys
        if key.is_one(POSITION) or value.is_one(POSITION):
            new_keys, queries = 1, 1 if is_square else queries
        past = keys - new_keys if has_past else 0
        if has_past and any(self.heads[role].is_one(POSITION) for role in PAST_ROLES):
            past = 1
        shapes = {}
        for role, heads in self.heads.items():
            length = past if role in PAST_ROLES else new_keys
            shapes[role] = heads.sample_shape(self._sample_sizes(role, queries, length))
        batch, query_heads, _, _ = self._sample_sizes("query")
        for role, mask in self.masks.items():
            full = [batch, query_heads, queries, past + new_keys]
            if mask.encoding is MaskEncoding.PADDING:
                del full[1 : 5 - len(mask.sizes)]
            pairs = zip(mask.sizes, full[len(full) - len(mask.sizes) :], strict=True)
            shapes[role] = tuple(1 if proved == 1 else size for proved, size in pairs)
        if self.input_bias:
            shapes["input_bias"] = (query_heads * (2 * self.head_dims[0] + self.head_dims[1]),)
        return shapes

    def sample_target(self, node: ir.Node) -> Shape:
        value, only_repeats = node.outputs[0], node.op_type == "Expand"
        for role, heads in {**self.heads, "result": self.output_heads}.items():
            if value in heads.groups:
                ordered = heads.sample_sizes(self._sample_sizes(role))
                sizes = dict(enumerate([1] * heads.rank if only_repeats else ordered, -heads.rank))
                sizes[REPEAT] = heads.repeats
                products = (math.prod(sizes[axis] for axis in g) for g in heads.groups[value])
                return tuple(max(size, -1) for size in products)
        # The only other case is an Expand of a mask to the shape of the scores.
        return (1,)

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        for lengths in SAMPLED_LENGTHS:
            arrays = {}
            for role, sizes in self._sample_shapes(*lengths).items():
                if role in self.masks:
                    array = self._draw_mask(random, role, sizes)
                else:
                    array = random.standard_normal(sizes)
                if role == "query":  # scaled so that no single key dominates the softmax
                    array *= min(1, 2 / abs(self.scale * math.sqrt(self.head_dims[0])))
                arrays[self.by_role[role]] = array
            yield arrays

    def _draw_mask(self, random: np.random.Generator, role: str, shape: Shape) -> Array:
        """Draws a mask that hides random keys, a whole tile of keys, and all keys from query 1."""
        encoding, rows = self.masks[role].encoding, (1,) * (2 - len(shape)) + shape
        is_visible, is_hidden_row = random.random(rows) < 0.75, np.zeros(rows, bool)
        is_visible[..., 60:130], is_visible[..., 0], is_hidden_row[..., 1:2, :] = False, True, True
        if role == "keep" or encoding is MaskEncoding.PADDING:
            array = (is_visible & ~is_hidden_row) ^ (encoding is MaskEncoding.INVERTED)
            return (array.astype(np.int32) if role == "mask" else array).reshape(shape)
        added = random.standard_normal(rows)
        if role == "mask":
            lowest = np.finfo(self.dtype.numpy()).min
            added = np.where(is_hidden_row, -np.inf, np.where(is_visible, added, lowest))
        return added.reshape(shape)
