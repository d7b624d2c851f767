"""ReduceSum(Cast(BitwiseXor(a, b))). It is replaced if:

1. a and b are int16 tensors, not known to differ in shape, and the Cast widens to int32 or
   int64;
2. the sum is over all elements;
3. nothing else reads the XOR or its widened copy.

A Clip to the int16 range and a Cast back join the site if they alone read the sum.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator

import onnx_ir as ir

from glufuse import ops
from glufuse.facts import Facts, operands, optional
from glufuse.families.xor_sum import INT16_RANGE, KIND, XorSum
from glufuse.graphs import op_name
from glufuse.match.gates import clamp
from glufuse.refusals import Code, Refusal, Refused

ROOTS = ("ReduceSum",)
_INT16 = ir.DataType.INT16
_SUM_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


def match(facts: Facts, root: ir.Node, skip: Collection[str]) -> Iterator[XorSum | Refusal]:
    cast = facts.through_casts(operands(root, 1)[0]).producer()
    xor = (
        facts.through_casts(operands(cast, 1)[0]).producer()
        if cast and op_name(cast) == "Cast"
        else None
    )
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
