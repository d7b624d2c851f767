"""CumSum. It is replaced if its axis is constant and its type a float."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import onnx_ir as ir

from glufuse import ops
from glufuse.facts import Facts, operands
from glufuse.families.scan import Scan
from glufuse.refusals import Code, Refusal, Refused
from glufuse.shapes.known import MOST_RANK

ROOTS = ("CumSum",)


def match(facts: Facts, root: ir.Node, skip: Collection[str]) -> Iterator[Scan | Refusal]:
    if "CumSum" in skip:
        return
    try:
        yield _make_site(facts, root)
    except Refused as refusal:
        yield refusal.at("CumSum", root.outputs[0])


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
    rank = MOST_RANK if hint is None else len(hint.dims)
    if len(axis) != 1 or not -rank <= axis[0] < rank or set(flags.values()) - {0, 1}:
        raise Refused(Code.MALFORMED, "its axis or its flags are out of range")
    return Scan(x, node.outputs[0], dtype, axis[0], **flags)
