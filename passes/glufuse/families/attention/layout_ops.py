"""Growing attention outward: to the Transposes of its heads, their repeats and its cache."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from glufuse.families.attention.dot_product import HEAD_ROLES, PAST_ROLES, Attention, Mask
from glufuse.families.attention.fallback import Causal, Guard
from glufuse.families.attention.heads import BATCH, DEPTH, POSITION, REPEAT, Heads
from glufuse.families.attention.site import MAX_HEAD_VALUES, MAX_HEADS
from glufuse.families.attention.views import MOVES, REPEATS, SCALES, View, Viewer
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.shapes.symbols import Size

_RANKS = (2, 3, 4)
# Whether to go past values whose shapes are read: before the attention, and after it.
_REACHES = ((True, True), (True, False), (False, False))


@dataclass(frozen=True)
class Core:
    """Attention without its surroundings. The other fields are those of `Attention`."""

    # By role: heads to look behind, with the node that reads them, or heads to take as they are.
    inputs: Mapping[str, tuple[ir.Value, ir.Node] | Heads]
    result: ir.Value | Heads
    dtype: ir.DataType
    is_key_transposed: bool = False
    presents: tuple[ir.Value, ...] = ()
    masks: Mapping[str, Mask] = field(default_factory=dict)
    scale: float = 1.0
    softcap: float = 0.0
    fill: float = 0.0
    repeats: int = 1
    causal: Causal = Causal.NO
    guard: Guard = Guard.NONE
    input_bias: ir.Value | None = None
    has_fixed_heads: bool = False


@dataclass(frozen=True)
class _Found:
    heads: Heads
    scale: float = 1.0
    stretched: Mapping[int, Size] = field(default_factory=dict)
    reader: ir.Node | None = None  # of heads.value


@dataclass(frozen=True)
class _Cache:
    fresh: Heads
    past: Heads
    present: ir.Value


def require_type(facts: Facts, value: ir.Value) -> ir.DataType:
    dtype = facts.dtype(value)
    if dtype is None:
        raise Refused(Code.TYPE, "its type is unknown")
    if dtype not in (ops.FLOAT32, ops.FLOAT16):
        raise Refused(Code.TYPE, f"no kernel of attention takes {ops.type_name(dtype)}")
    return dtype


def require_sizes(heads: int, *depths: int | None) -> None:
    if not all(depths):
        raise Refused(Code.SHAPE, "the depth of its heads is not known")
    values = heads * max(filter(None, depths))
    if not 0 < heads <= MAX_HEADS or values > MAX_HEAD_VALUES:
        raise Refused(Code.SHAPE, "its heads are too many or too deep to be checked")


def absorb_layout_ops(facts: Facts, core: Core) -> Attention:
    """The largest site whose inner values nothing else reads."""
    for reach in _REACHES:
        site = _Surroundings(facts, core, *reach).site()
        try:
            facts.require_exclusive(site)
        except Refused:
            if reach is _REACHES[-1]:
                raise
        else:
            break
    return site


class _Surroundings:
    def __init__(self, facts: Facts, core: Core, before: bool, after: bool) -> None:
        self._facts, self._core, self._symbols = facts, core, facts.symbols
        self._viewer = Viewer(facts, core.dtype, past_shapes=before)
        self._later_viewer = Viewer(facts, core.dtype, past_shapes=after)
        self._takes_cache = before and not core.presents and core.causal is Causal.NO

    def site(self) -> Attention:
        core = self._core
        found = {"query": next(self._candidates("query", MOVES | SCALES))}
        found["key"], found["value"] = self._keys_and_values(found["query"].heads)
        for role in PAST_ROLES if "past_key" in core.inputs else ():
            found[role] = next(self._candidates(role, ()))
        heads = {role: found[role].heads for role in found}
        attended, presents = self._attended(heads), core.presents
        keys, values = (self._cache(found[role], attended.value) for role in ("key", "value"))
        if keys and values and keys.present is not values.present:
            heads |= {"key": keys.fresh, "past_key": keys.past}
            heads |= {"value": values.fresh, "past_value": values.past}
            presents = keys.present, values.present
        # Where an Expand may lengthen an axis, the shapes after it cannot be worked out.
        inner = {value for part in heads.values() for value in part.groups}
        for role in (role for role in HEAD_ROLES if found[role].stretched):
            inner -= {v for v in found[role].heads.groups if self._follows_expand(found[role], v)}
        site = Attention(
            heads=heads,
            attended=attended,
            presents=presents,
            dtype=core.dtype,
            masks=core.masks,
            scale=core.scale * found["query"].scale * found["key"].scale,
            softcap=core.softcap,
            fill=core.fill,
            repeats=core.repeats * found["key"].heads.repeats,
            causal=core.causal,
            guard=core.guard,
            input_bias=core.input_bias,
            has_fixed_heads=core.has_fixed_heads,
            inner=inner,
            stretches_keys=any(POSITION in found[role].stretched for role in ("key", "value")),
        )
        _require_form(site)
        return site

    @staticmethod
    def _follows_expand(found: _Found, value: ir.Value) -> bool:
        values = list(found.heads.groups)
        return any(op_name(v.producer()) == "Expand" for v in values[: values.index(value) + 1])

    def _candidates(self, role: str, kinds: Collection[str]) -> Iterator[_Found]:
        """The furthest first, but those with a contiguous depth before the others."""
        given = self._core.inputs[role]
        if isinstance(given, Heads):
            return iter([_Found(given)])
        is_transposed = role == "key" and self._core.is_key_transposed
        found = [
            self._found(v, given[1], is_transposed) for v in self._viewer.behind(*given, kinds)
        ]
        if not found or found[0].heads.rank not in _RANKS:
            raise Refused(Code.SHAPE, f"its {role} is not known to have 2 to 4 axes")
        return iter(sorted(found, key=lambda candidate: not candidate.heads.has_rows))

    def _found(self, view: View, reader: ir.Node, is_transposed: bool = False) -> _Found:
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
        stretched = {places[axis]: size for axis, size in view.stretched.items()}
        first = next(iter(groups)).producer() if groups else reader
        return _Found(heads, view.scale, stretched, first)

    def _keys_and_values(self, query: Heads) -> tuple[_Found, _Found]:
        # A node with a cache of its own appends them as they reach it.
        kinds = MOVES if self._core.presents else MOVES | REPEATS
        key_kinds = kinds if self._core.presents else kinds | SCALES
        keys, values = (
            [found for found in self._candidates(role, allowed) if self._broadcasts(found, query)]
            for role, allowed in (("key", key_kinds), ("value", kinds))
        )
        # The last of each takes in nothing, so there is a pair.
        return next((k, v) for k in keys for v in values if k.heads.repeats == v.heads.repeats)

    def _broadcasts(self, found: _Found, query: Heads) -> bool:
        """Whether the result is the same if the kernel broadcasts in an Expand's place.

        Copies of a lone key give the result that it gives. Copies of a batch must be the queries'.
        """
        if not found.stretched.keys() <= ({BATCH} if self._core.causal else {BATCH, POSITION}):
            return False
        if BATCH not in found.stretched:
            return True
        sizes = self._symbols.shape(query.value) or ()
        is_alike = query.rank == found.heads.rank and not query.is_merged
        return is_alike and self._symbols.covers(sizes[query.axes[BATCH]], found.stretched[BATCH])

    def _attended(self, heads: Mapping[str, Heads]) -> Heads:
        result = self._core.result
        if isinstance(result, Heads):
            return result
        rank = heads["query"].rank
        sizes = (*(self._facts.shape(result) or [None] * rank)[:DEPTH], heads["value"].depth)
        for view in self._later_viewer.after(result):
            last = list(view.groups)[-1]
            is_same = len(view.axes) == rank and self._facts.dtype(last) == self._core.dtype
            if is_same and view.axes[DEPTH] == rank - 1:
                groups = {
                    value: [tuple(axis - rank for axis in group) for group in shape]
                    for value, shape in view.groups.items()
                }
                return Heads(last, tuple(view.axes), sizes, groups=groups)
        return Heads(result, tuple(range(rank)), sizes)

    def _cache(self, found: _Found, result: ir.Value) -> _Cache | None:
        """The Concat that gives these heads, if nothing needs it before `result`."""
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
        fresh, earlier = (
            self._with_rows(v, concat, k) for v, k in ((new, MOVES), (past, ["Concat"]))
        )
        if not fresh or not earlier or self._facts.dtype(present) != self._core.dtype:
            return None
        whole = {present: [(axis,) for axis in range(-rank, 0)]}
        groups = {**fresh.groups, **whole, **found.heads.groups}
        # What the Concat proves of one side holds for the other.
        sizes = (*found.heads.sizes[:POSITION], fresh.sizes[POSITION], found.heads.depth)
        earlier_sizes = (*sizes[:POSITION], earlier.sizes[POSITION], sizes[DEPTH])
        return _Cache(
            dataclasses.replace(fresh, sizes=sizes, groups=groups, repeats=found.heads.repeats),
            dataclasses.replace(earlier, sizes=earlier_sizes),
            present,
        )

    def _with_rows(self, value: ir.Value, reader: ir.Node, kinds: Collection[str]) -> Heads | None:
        found = (
            self._found(view, reader).heads for view in self._viewer.behind(value, reader, kinds)
        )
        return next((heads for heads in found if heads.has_rows), None)


def _require_form(site: Attention) -> None:
    rank = site.attended.rank
    if any(heads.rank != rank for heads in site.heads.values()):
        raise Refused(Code.SHAPE, "its queries, keys and values differ in rank")
    if any(len(mask.sizes) > rank for mask in site.masks.values()):
        raise Refused(Code.SHAPE, "its mask has more axes than its scores")
    require_sizes(site.sample_heads(2)[0], *site.depths)
    widened = (value for role, value in site.by_role.items() if role not in PAST_ROLES)
    if not set(site.unwidened).isdisjoint(widened):
        raise Refused(Code.TYPE, "its float16 cache is also another of its inputs")
    numbers = [site.scale, site.scale / (site.softcap or 1), site.softcap or 1]
    if not all(1e-30 < abs(number) < 1e30 for number in numbers) or math.isnan(site.fill):
        raise Refused(Code.NEAR_MISS, "its scale or its cap is out of range")
