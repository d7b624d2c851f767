"""Extends an attention site over its Transposes, its repeats of KV heads and its cache Concats."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from glufuse.families.attention.dot_product import HEAD_ROLES, PAST_ROLES, Attention, Mask
from glufuse.families.attention.fallback import Causal, Guard
from glufuse.families.attention.heads import BATCH, HEAD_DIM, POSITION, REPEAT, Heads, swapped_axes
from glufuse.families.attention.site import MAX_HEADS, MAX_HIDDEN_SIZE
from glufuse.families.attention.views import MOVES, REPEATS, SCALES, View, Viewer
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.shapes.symbols import Size

_RANKS = (2, 3, 4)
# Whether to absorb values that a Shape also reads, as (before the attention, after it). The choices
# are tried in this order.
_SHAPE_READER_CHOICES = ((True, True), (True, False), (False, False))


@dataclass(frozen=True)
class Core:
    """Attention before any layout op is absorbed. Most fields are copied to `Attention`."""

    # The inputs by role. A (value, reader) pair is searched upstream for layout ops, and a Heads is
    # used as it is.
    inputs: Mapping[str, tuple[ir.Value, ir.Node] | Heads]
    result: ir.Value | Heads
    dtype: ir.DataType
    is_key_transposed: bool = False
    is_value_transposed: bool = False  # The result is then transposed too.
    presents: tuple[ir.Value, ...] = ()
    masks: Mapping[str, Mask] = field(default_factory=dict)
    scale: float = 1.0
    softcap: float = 0.0
    fill: float = 0.0
    bias_scale: float = 1.0
    repeats: int = 1
    causal: Causal = Causal.NO
    guard: Guard = Guard.NONE
    input_bias: ir.Value | None = None
    has_fixed_heads: bool = False


@dataclass(frozen=True)
class _Candidate:
    """A candidate for one input of the fused node."""

    heads: Heads
    scale: float = 1.0
    expanded: Mapping[int, Size] = field(default_factory=dict)
    reader: ir.Node | None = None  # the node of the site that reads heads.value


@dataclass(frozen=True)
class _Cache:
    new: Heads
    past: Heads
    present: ir.Value


def require_sizes(heads: int, *head_dims: int | None) -> None:
    if not all(head_dims):
        raise Refused(Code.SHAPE, "its head_dim is not known")
    hidden_size = heads * max(filter(None, head_dims))
    if not 0 < heads <= MAX_HEADS or hidden_size > MAX_HIDDEN_SIZE:
        raise Refused(Code.SHAPE, "its heads are too many or too deep to be checked")


def absorb_layout_ops(facts: Facts, core: Core) -> Attention:
    """Returns the largest site around `core` whose inner values no other node reads."""
    for choice in _SHAPE_READER_CHOICES:
        site = _LayoutMatcher(facts, core, *choice).site()
        try:
            facts.require_exclusive(site)
        except Refused:
            if choice is _SHAPE_READER_CHOICES[-1]:
                raise
        else:
            break
    return site


class _LayoutMatcher:
    def __init__(self, facts: Facts, core: Core, before: bool, after: bool) -> None:
        self._facts, self._core, self._symbols = facts, core, facts.symbols
        self._viewer = Viewer(facts, core.dtype, ignores_shape_readers=before)
        self._later_viewer = Viewer(facts, core.dtype, ignores_shape_readers=after)
        # If the result's channels come first, the kernel also reads such inputs where they lie.
        self._has_channels_first = core.is_value_transposed or self._result_is_swapped()
        self._takes_cache = before and not core.presents and core.causal is Causal.NO
        self._takes_cache &= not self._has_channels_first

    def _result_is_swapped(self) -> bool:
        result = self._core.result
        if isinstance(result, Heads) or self._core.presents:
            return False
        view = next(self._later_viewer.downstream(result), None)
        return view is not None and tuple(view.axes) == swapped_axes(len(view.axes))

    def site(self) -> Attention:
        core = self._core
        found = {"query": next(self._candidates("query", MOVES | SCALES))}
        found["key"], found["value"] = self._keys_and_values(found["query"].heads)
        if "past_key" in core.inputs:
            for role in PAST_ROLES:
                found[role] = next(self._candidates(role, ()))
        heads = {role: found[role].heads for role in found}
        output_heads, presents = self._output_heads(heads), core.presents
        keys, values = (self._cache(found[role], output_heads.value) for role in ("key", "value"))
        if keys and values and keys.present is not values.present:
            heads |= {"key": keys.new, "past_key": keys.past}
            heads |= {"value": values.new, "past_value": values.past}
            presents = keys.present, values.present
        # If an Expand may lengthen an axis, the shapes after it cannot be computed.
        inner = {value for part in heads.values() for value in part.groups}
        for role in HEAD_ROLES:
            part = found[role]
            if part.expanded:
                inner -= {v for v in part.heads.groups if self._follows_expand(part, v)}
        site = Attention(
            heads=heads,
            output_heads=output_heads,
            presents=presents,
            dtype=core.dtype,
            masks=core.masks,
            scale=core.scale * found["query"].scale * found["key"].scale,
            softcap=core.softcap,
            fill=core.fill,
            bias_scale=core.bias_scale,
            repeats=core.repeats * found["key"].heads.repeats,
            causal=core.causal,
            guard=core.guard,
            input_bias=core.input_bias,
            has_fixed_heads=core.has_fixed_heads,
            inner=inner,
            expands_keys=any(POSITION in found[role].expanded for role in ("key", "value")),
        )
        _require_supported(site)
        return site

    @staticmethod
    def _follows_expand(found: _Candidate, value: ir.Value) -> bool:
        values = list(found.heads.groups)
        return any(op_name(v.producer()) == "Expand" for v in values[: values.index(value) + 1])

    def _candidates(self, role: str, kinds: Collection[str]) -> Iterator[_Candidate]:
        """Returns the values that could be the input for a role, the furthest upstream first.

        Those that the kernel can read where they lie come before all the others.
        """
        given = self._core.inputs[role]
        if isinstance(given, Heads):
            return iter([_Candidate(given)])
        is_transposed = role == "key" and self._core.is_key_transposed
        is_transposed |= role == "value" and self._core.is_value_transposed
        found = [
            self._candidate(v, given[1], is_transposed)
            for v in self._viewer.upstream(*given, kinds)
        ]
        if not found or found[0].heads.rank not in _RANKS:
            raise Refused(Code.SHAPE, f"its {role} is not known to have 2 to 4 axes")
        return iter(sorted(found, key=lambda candidate: not candidate.heads.is_in_place))

    def _candidate(self, view: View, reader: ir.Node, is_transposed: bool = False) -> _Candidate:
        axes = list(view.axes)
        if is_transposed:
            axes[-2:] = axes[:-3:-1]
        places = {axis: place - len(axes) for place, axis in enumerate(axes)} | {REPEAT: REPEAT}
        groups = {
            value: [tuple(places[axis] for axis in group) for group in shape]
            for value, shape in view.groups.items()
        }
        sizes = self._symbols.shape(view.source) or ()
        numbers = tuple(sizes[axis].number for axis in axes)
        heads = Heads(view.source, tuple(axes), numbers, groups=groups, repeats=view.repeats)
        if (
            self._has_channels_first
            and tuple(axes[POSITION:]) == swapped_axes(len(axes))[POSITION:]
        ):
            heads = dataclasses.replace(heads, is_read_transposed=len(axes) > 1)
        expanded = {places[axis]: size for axis, size in view.expanded.items()}
        first = next(iter(groups)).producer() if groups else reader
        return _Candidate(heads, view.scale, expanded, first)

    def _keys_and_values(self, query: Heads) -> tuple[_Candidate, _Candidate]:
        # A node with its own cache appends keys and values as it receives them, so a repeat or a
        # scale before it cannot be absorbed.
        kinds = MOVES if self._core.presents else MOVES | REPEATS
        key_kinds = kinds if self._core.presents else kinds | SCALES
        keys, values = (
            [found for found in self._candidates(role, allowed) if self._broadcasts(found, query)]
            for role, allowed in (("key", key_kinds), ("value", kinds))
        )
        # Each list has a candidate that absorbs nothing, so some pair always matches.
        return next((k, v) for k in keys for v in values if k.heads.repeats == v.heads.repeats)

    def _broadcasts(self, found: _Candidate, query: Heads) -> bool:
        """Whether the result stays the same if the kernel broadcasts in place of an Expand.

        Attending to copies of a single key gives the same result as attending to that key. An
        expanded batch must have the size of the queries' batch.
        """
        if not found.expanded.keys() <= ({BATCH} if self._core.causal else {BATCH, POSITION}):
            return False
        if BATCH not in found.expanded:
            return True
        sizes = self._symbols.shape(query.value) or ()
        is_alike = query.rank == found.heads.rank and not query.is_merged
        return is_alike and self._symbols.covers(sizes[query.axes[BATCH]], found.expanded[BATCH])

    def _output_heads(self, heads: Mapping[str, Heads]) -> Heads:
        """Returns the result, after the furthest Transpose that the kernel can absorb."""
        result = self._core.result
        if isinstance(result, Heads):
            return result
        rank = heads["query"].rank
        sizes = (*(self._facts.shape(result) or [None] * rank)[:HEAD_DIM], heads["value"].head_dim)
        if self._core.is_value_transposed:
            return Heads(result, swapped_axes(rank), (*sizes[:POSITION], None, sizes[HEAD_DIM]))
        for view in self._later_viewer.downstream(result):
            last = list(view.groups)[-1]
            is_same = len(view.axes) == rank and self._facts.dtype(last) == self._core.dtype
            is_swapped = self._has_channels_first and tuple(view.axes) == swapped_axes(rank)
            if is_same and (is_swapped or view.axes[HEAD_DIM] == rank - 1):
                groups = {
                    value: [tuple(axis - rank for axis in group) for group in shape]
                    for value, shape in view.groups.items()
                }
                return Heads(last, tuple(view.axes), sizes, groups=groups)
        return Heads(result, tuple(range(rank)), sizes)

    def _cache(self, found: _Candidate, result: ir.Value) -> _Cache | None:
        """Returns the KV cache, if these heads are a Concat of past and new positions.

        Returns None if another node reads the Concat before `result` is computed.
        """
        present, rank = found.heads.value, found.heads.rank
        concat = present.producer()
        if not self._takes_cache or not concat or op_name(concat) != "Concat":
            return None
        past, new = concat.inputs if len(concat.inputs) == 2 else (None, None)
        is_appended = concat.attributes.get_int("axis") in (POSITION, rank + POSITION)
        is_in_order = found.heads.axes == tuple(range(rank))
        if not (past and new and is_appended and is_in_order and concat.graph is result.graph):
            return None
        readers = self._facts.data_readers(present)
        others = [node for node in readers if node is not found.reader]
        if (
            any(self._facts.precedes(node, result) for node in others)
            or len(readers) > len(others) + 1
        ):
            return None
        new_heads = self._contiguous_heads(new, concat, MOVES)
        past_heads = self._contiguous_heads(past, concat, ["Concat"])
        if not new_heads or not past_heads or self._facts.dtype(present) != self._core.dtype:
            return None
        whole = {present: [(axis,) for axis in range(-rank, 0)]}
        groups = {**new_heads.groups, **whole, **found.heads.groups}
        # The inputs of a Concat agree on all other axes, so a size proved for one holds for both.
        sizes = (*found.heads.sizes[:POSITION], new_heads.sizes[POSITION], found.heads.head_dim)
        past_sizes = (*sizes[:POSITION], past_heads.sizes[POSITION], sizes[HEAD_DIM])
        return _Cache(
            dataclasses.replace(new_heads, sizes=sizes, groups=groups, repeats=found.heads.repeats),
            dataclasses.replace(past_heads, sizes=past_sizes),
            present,
        )

    def _contiguous_heads(
        self, value: ir.Value, reader: ir.Node, kinds: Collection[str]
    ) -> Heads | None:
        for view in self._viewer.upstream(value, reader, kinds):
            heads = self._candidate(view, reader).heads
            if heads.is_contiguous:
                return heads
        return None


def _require_supported(site: Attention) -> None:
    rank = site.output_heads.rank
    if any(heads.rank != rank for heads in site.heads.values()):
        raise Refused(Code.SHAPE, "its queries, keys and values differ in rank")
    if any(len(mask.sizes) > rank for mask in site.masks.values()):
        raise Refused(Code.SHAPE, "its mask has more axes than its scores")
    require_sizes(site.sample_heads(2)[0], *site.head_dims)
    widened = (value for role, value in site.by_role.items() if role not in PAST_ROLES)
    if not set(site.unwidened).isdisjoint(widened):
        raise Refused(Code.TYPE, "its float16 cache is also another of its inputs")
    numbers = [site.scale, site.scale / (site.softcap or 1), site.softcap or 1, site.bias_scale]
    if not all(1e-30 < abs(number) < 1e30 for number in numbers) or math.isnan(site.fill):
        raise Refused(Code.NEAR_MISS, "its scale or its cap is out of range")
