"""The ReduceXorSum family, which replaces ReduceSum(Cast(BitwiseXor(a, b))) if:

1. a and b are int16 tensors, not known to differ in shape, and the Cast widens to int32 or
   int64;
2. the sum is over all elements;
3. nothing else reads the XOR or its widened copy.

A Clip to the int16 range and a Cast to int16 are fused too, if nothing else reads the sum.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.errors import GlufuseError
from glufuse.fusion.family import Family
from glufuse.fusion.op_info import OpInfo, stated_type, unbounded_work
from glufuse.fusion.options import Options
from glufuse.fusion.search import Search
from glufuse.fusion.site import Inputs, NodeSpec, Shape, Site, short_shape, upper_bounds
from glufuse.graph import ops
from glufuse.graph.body import Body, Reference
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, operands, optional
from glufuse.graph.patterns import clamp
from glufuse.graph.refusals import Code, Refusal, Refused
from glufuse.graph.shapes.known import Array, Known
from glufuse.weights.store import Store
from glufuse.workspace.buffers import Tiling, buffer_bounds, plan_elementwise
from glufuse.workspace.plan import Bounds, LiveBuffers, Plan, PlanRequest

KIND = "ReduceXorSum"
INT16_RANGE = (-(2**15), 2**15 - 1)
# The check's samples are this long, so that large elements overflow an int32 sum.
_OVERFLOWING_LENGTH = 70_001
_TILING = Tiling(tensors=2, cpu_tile=8192, step=32)
_INT16 = ir.DataType.INT16
_SUM_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


@dataclass(frozen=True, eq=False)
class XorSum(Site):
    IS_EXACT = True

    a: ir.Value
    b: ir.Value
    result: ir.Value
    sum_type: ir.DataType
    keepdims: int
    saturates: bool = False  # the sum is clipped to int16
    dtype: ir.DataType = ir.DataType.INT16

    @property
    def kind(self) -> str:
        return KIND

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return (self.a, self.b)

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return (self.result,)

    def spec(self, store: Store) -> NodeSpec:
        attributes = {"keepdims": self.keepdims}
        if self.saturates:
            return NodeSpec(
                f"Saturated{KIND}", {**attributes, "sum_type": int(self.sum_type)}, "ab"
            )
        return NodeSpec(f"{KIND}{self.sum_type.bitwidth}", attributes, "ab")

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        return dict(zip("ab", operands, strict=True))

    def plan(self, facts: Facts, options: Options) -> Plan:
        shape = upper_bounds(facts, self.a, options)
        return XorSumFamily().plan(self._request([None] if shape is None else shape, options))

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        sum_type = Reference("sum_type" if self.saturates else "T")
        wide = op.Cast(op.BitwiseXor(inputs["a"], inputs["b"]), to=sum_type)
        total = op.ReduceSum(wide, keepdims=Reference("keepdims"))
        if not self.saturates:
            return [total]
        limits = (op.Cast(op.integers(limit), to=sum_type) for limit in INT16_RANGE)
        return [op.narrow(op.Clip(total, *limits))]

    def sample_shape(self, facts: Facts) -> Shape:
        return short_shape(facts, self.a, -1, _OVERFLOWING_LENGTH)

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        a, b = (random.integers(*INT16_RANGE, shape, np.int16, endpoint=True) for _ in range(2))
        for first, second in ((a, b), (a >> 12, b >> 12), (a & 0x7FFF | 0x7F00, b & 0xFF)):
            yield {self.b: np.asarray(second, np.int16), self.a: np.asarray(first, np.int16)}


def _match(facts: Facts, root: ir.Node, skip: Collection[str]) -> Iterator[XorSum | Refusal]:
    cast = facts.through_casts(operands(root, 1)[0]).producer()
    if cast is None or op_name(cast) != "Cast":
        return
    xor = facts.through_casts(operands(cast, 1)[0]).producer()
    if xor is None or op_name(xor) != "BitwiseXor" or KIND in skip:
        return
    try:
        yield _saturated(facts, _make_site(facts, xor, root))
    except Refused as refusal:
        yield refusal.at(KIND, root.outputs[0])


def _make_site(facts: Facts, xor: ir.Node, total: ir.Node) -> XorSum:
    a, b = map(facts.through_casts, operands(xor, 2))
    sum_type = facts.dtype(total.outputs[0])
    if facts.dtype(a) != _INT16:
        raise Refused(Code.TYPE, "its inputs are not int16")
    if sum_type is None or sum_type not in _SUM_TYPES:
        name = ops.type_name(sum_type) if sum_type else "an unknown type"
        raise Refused(Code.TYPE, f"it sums in {name}, which one pass cannot keep exact")
    if facts.one_broadcasts(a, b):
        raise Refused(Code.SHAPE, "its inputs do not have one shape")
    given, rank = optional(total, 1), len(facts.shape(xor.outputs[0]) or ())
    axes = facts.integers(given) if given else []
    if axes == []:
        sums_all = not total.attributes.get_int("noop_with_empty_axes")
    else:
        sums_all = axes is not None and sorted(n + rank * (n < 0) for n in axes) == [*range(rank)]
    if not sums_all:
        raise Refused(Code.SHAPE, "it is not known to sum over all elements")
    keepdims = int(total.attributes.get_int("keepdims", 1) != 0)
    site = XorSum(a, b, total.outputs[0], sum_type, keepdims)
    facts.require_exclusive(site)
    return site


def _saturated(facts: Facts, site: XorSum) -> XorSum:
    """Extends the site over a Clip to the int16 range and a Cast to int16, if they follow it."""
    value, low, high = site.output, -float("inf"), float("inf")
    while (reader := facts.sole_reader(value)) and op_name(reader) in ("Clip", "Max", "Min"):
        x, new_low, new_high = clamp(facts, reader.outputs[0])
        scalars = all(
            facts.shape(limit) == () for limit in reader.inputs if limit and limit is not x
        )
        if x is not value or not scalars:
            return site
        value, low, high = reader.outputs[0], max(low, new_low), min(high, new_high)
    if reader is None or op_name(reader) != "Cast" or facts.dtype(reader.outputs[0]) != _INT16:
        return site
    if (low, high) != INT16_RANGE:
        return site
    return dataclasses.replace(site, result=reader.outputs[0], saturates=True)


def _infer(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    dims = inputs[0].join(inputs[-1]).dims
    kept = dims and (1,) * len(dims)
    return [Known(stated_type(node), kept if node.attributes.get_int("keepdims") else ())]


class XorSumFamily(Family):
    kinds = (KIND,)
    ops = dict.fromkeys(
        (f"{KIND}32", f"{KIND}64", f"Saturated{KIND}"),
        OpInfo(KIND, _infer, other_work=unbounded_work),
    )
    dtypes = ("int16",)
    plan_flags = ("reuse_source",)

    def match(self, search: Search) -> Iterator[Site | Refusal]:
        yield from search.walk({"ReduceSum": _match})

    def plan(self, request: PlanRequest) -> Plan:
        return plan_elementwise(request, self.live_buffers(request), _TILING)

    def bounds(self, request: PlanRequest) -> Bounds:
        if not request.shape:
            raise GlufuseError(f"{KIND} needs a shape of rank 1 or more")
        whole = buffer_bounds(request, self.live_buffers(request)).max
        return Bounds(whole, whole)

    def live_buffers(self, request: PlanRequest) -> LiveBuffers:
        return LiveBuffers(2 if request.flags.get("reuse_source") else 3, 0)
