"""The CumSum family. A CumSum is replaced if its axis is constant and its input is a float."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from glufuse.check import estimates
from glufuse.check.estimates import Estimate, wide
from glufuse.check.reference import Attributes
from glufuse.errors import GlufuseError
from glufuse.fusion.family import Family, ReferenceRule
from glufuse.fusion.op_info import OpInfo, stated_type, unbounded_work
from glufuse.fusion.options import Options
from glufuse.fusion.search import Search
from glufuse.fusion.site import (
    LONG_AXIS,
    Inputs,
    NodeSpec,
    Shape,
    Site,
    assumed_rank,
    draw_spread,
    short_shape,
    upper_bounds,
)
from glufuse.graph import ops
from glufuse.graph.body import Body, Reference
from glufuse.graph.facts import Facts, operands
from glufuse.graph.refusals import Code, Refusal, Refused
from glufuse.graph.shapes.known import MAX_RANK, Array, Known
from glufuse.weights.layout import round_up
from glufuse.weights.store import Store
from glufuse.workspace.buffers import ALIGNMENT, max_tile, round_down
from glufuse.workspace.plan import (
    ELEMENT_SIZES,
    MAX_TILE,
    Bounds,
    LiveBuffers,
    Plan,
    PlanRequest,
    product,
)
from glufuse.workspace.targets import CPU

KIND = "CumSum"
# Along the last axis, a tile has a multiple of this many rows.
_TILE_ROWS = 16
# A scan along any other axis takes this many columns in a tile on a CPU. ONNX Runtime streams whole
# float32 rows, and only wide tiles keep up with that.
_CPU_COLUMNS, _CPU_FLOAT32_COLUMNS = 1024, 4096
# On fewer elements, the kernel was measured to be no faster than ONNX Runtime's CumSum.
_MIN_ELEMENTS = 1024
# The min (columns, elements) for a scan along any other axis, by the bits of an element. ONNX
# Runtime vectorizes that scan in float32, so there the only gain comes from threads.
_MIN_COLUMN_SCAN = {16: (64, _MIN_ELEMENTS), 32: (256, 1 << 18)}


@dataclass(frozen=True, eq=False)
class Scan(Site):
    IS_EXACT = True

    x: ir.Value
    result: ir.Value
    dtype: ir.DataType
    axis: int
    exclusive: int
    reverse: int

    @property
    def kind(self) -> str:
        return KIND

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return (self.x,)

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return (self.result,)

    def spec(self, store: Store) -> NodeSpec:
        flags = {"exclusive": self.exclusive, "reverse": self.reverse}
        return NodeSpec(KIND, {"axis": np.array(self.axis, np.int64), **flags}, ["x"])

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        return {"x": operands[0]}

    def plan(self, facts: Facts, options: Options) -> Plan:
        shape = upper_bounds(facts, self.x, options) or [None] * assumed_rank(self.axis)
        axis = self.axis % len(shape)
        last_axis = product(shape[axis + 1 :]) == 1
        split = axis if last_axis else axis + 1
        folded = [product(shape[:split]), product(shape[split:])]
        return _plan(self._request(folded, options, last_axis=last_axis))

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        flags = {name: Reference(name) for name in ("exclusive", "reverse")}
        return [op.narrow(op.CumSum(op.widen(inputs["x"]), op.parameter("axis"), **flags))]

    def why_unprofitable(self, facts: Facts) -> str | None:
        hint = facts.hint(self.x)
        sizes = hint.sizes if hint else [None] * assumed_rank(self.axis)
        inner, min_elements = product(sizes[self.axis % len(sizes) + 1 :]), _MIN_ELEMENTS
        if inner != 1:
            columns, min_elements = _MIN_COLUMN_SCAN[self.dtype.bitwidth]
            if (inner or 0) < columns:
                return "its rows are not known to be long enough for vectors to be faster"
        elements = product(sizes)
        return "it is too small to get faster" if elements and elements < min_elements else None

    def sample_shape(self, facts: Facts) -> Shape:
        return short_shape(facts, self.x, self.axis, LONG_AXIS) or (LONG_AXIS,)

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        return draw_spread(random, {self.x: shape})


def _match(facts: Facts, root: ir.Node, skip: Collection[str]) -> Iterator[Scan | Refusal]:
    if KIND in skip:
        return
    try:
        yield _make_site(facts, root)
    except Refused as refusal:
        yield refusal.at(KIND, root.outputs[0])


def _make_site(facts: Facts, node: ir.Node) -> Scan:
    x, given_axis = map(facts.through_casts, operands(node, 2))
    dtype, axis = facts.dtype(x), facts.integers(given_axis)
    if dtype is None:
        raise Refused(Code.TYPE, "its input's type is unknown")
    if dtype not in ops.FLOAT_TYPES:
        scan = "an integer scan" if dtype.is_integer() else "a scan"
        raise Refused(Code.TYPE, f"it is {scan}, and no kernel takes {ops.type_name(dtype)}")
    if axis is None:
        raise Refused(Code.NOT_CONSTANT, "its axis is only known at run time")
    flags = {name: node.attributes.get_int(name, 0) for name in ("exclusive", "reverse")}
    # The kernel finds the axis at run time, so the rank need not be known.
    hint = facts.hint(x)
    rank = MAX_RANK if hint is None else len(hint.dims)
    if len(axis) != 1 or not -rank <= axis[0] < rank or set(flags.values()) - {0, 1}:
        raise Refused(Code.MALFORMED, "its axis or its flags are out of range")
    return Scan(x, node.outputs[0], dtype, axis[0], **flags)


def _buffers(request: PlanRequest) -> int:
    if request.flags.get("last_axis", True):
        return 3 if request.element_size == 2 else 2
    return 2 if request.element_size == 2 else 0


def _bounds(request: PlanRequest, outer: int, inner: int) -> Bounds:
    row = inner * _buffers(request) * request.element_size
    if request.flags.get("last_axis", True):
        return Bounds(_TILE_ROWS * row, round_up(outer, _TILE_ROWS) * row)
    return Bounds(outer * row, outer * row)


def _plan(request: PlanRequest) -> Plan:
    """Plans a scan of [outer, inner], where outer is the product of all axes but the last."""
    if not request.shape:
        raise GlufuseError("CumSum needs a shape of rank 1 or more")
    outer, inner = product(request.shape[:-1]), request.shape[-1]
    step = ALIGNMENT // request.element_size
    padded = None if inner is None else round_up(inner, step)
    minimum = _bounds(request, 1, step).min
    maximum = _bounds(request, outer, padded).max if outer and padded else None
    request.require_budget(minimum)
    per_element = _buffers(request) * request.element_size
    if not request.flags.get("last_axis", True):
        columns = _CPU_COLUMNS if per_element else _CPU_FLOAT32_COLUMNS
        tile = round_down(max_tile(request, per_element, 2, columns), step)
        tile = min(tile, padded or tile)
        carries = per_element and (maximum is None or tile * per_element < maximum)
        note = "each strip of columns carries its sums from row to row" if carries else None
        segment = {"segment": MAX_TILE}
        return Plan(tile, "columns", inner, tile * per_element, minimum, maximum, segment, note)
    max_elements = max_tile(request, per_element, 2, CPU.usable_bytes // per_element)
    if padded and _TILE_ROWS * padded <= max_elements:
        rows = round_down(max_elements // padded, _TILE_ROWS)
        rows, columns, note = min(rows, round_up(outer or rows, _TILE_ROWS)), padded, None
    else:
        rows, columns = _TILE_ROWS, round_down(max_elements // _TILE_ROWS, step)
        note = f"rows are split every {columns} elements, and the sum is carried"
    workspace = rows * columns * per_element
    return Plan(rows, "rows", outer, workspace, minimum, maximum, {"segment": columns}, note)


def _in_float64(a: Attributes, x: Any, given_axis: Array) -> Estimate:
    axis, order = given_axis.item(), -1 if a.get("reverse") else 1
    x = wide(x).moved(lambda array: np.moveaxis(array, axis, 0)[::order])
    if a.get("exclusive"):
        x = x.moved(lambda array: np.concatenate([np.zeros_like(array[:1]), array[:-1]]))
    return estimates.running_sum(x, 0).moved(lambda array: np.moveaxis(array[::order], 0, axis))


def _infer(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    return [Known(stated_type(node), inputs[0].dims)]


class CumSumFamily(Family):
    kinds = (KIND,)
    ops: Mapping[str, OpInfo] = {KIND: OpInfo(KIND, _infer, other_work=unbounded_work)}
    reference: Mapping[str, ReferenceRule] = {"CumSum": _in_float64}
    plan_flags = ("last_axis",)

    def match(self, search: Search) -> Iterator[Site | Refusal]:
        yield from search.walk({"CumSum": _match})

    def plan(self, request: PlanRequest) -> Plan:
        return _plan(request)

    def bounds(self, request: PlanRequest) -> Bounds:
        if len(request.sizes) != 2:
            raise GlufuseError(f"CumSum's bounds need a shape [outer, inner], not {request.sizes}")
        row = request.sizes[1] * request.element_size
        if row % ALIGNMENT:
            raise GlufuseError(
                f"CumSum's bounds need rows of a multiple of {ALIGNMENT} bytes, not {row}"
            )
        return _bounds(request, *request.sizes)

    def live_buffers(self, request: PlanRequest) -> LiveBuffers:
        return LiveBuffers(_buffers(request), 0)

    def shape_for_bounds(self, shape: Sequence[int], dtype: str) -> Sequence[int]:
        return [math.prod(shape[:-1]), round_up(shape[-1], ALIGNMENT // ELEMENT_SIZES[dtype])]
