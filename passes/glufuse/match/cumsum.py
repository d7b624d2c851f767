"""CumSum. It is replaced if its axis is constant and its type a float."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from glufuse import ops
from glufuse.match.facts import Facts, operands
from glufuse.match.sites import Refusal, Refused, Site
from glufuse.shapes.known import MOST_RANK, Array

ROOTS = ("CumSum",)


def match(facts: Facts, root: ir.Node, skip: Collection[str]) -> Iterator[Site | Refusal]:
    if "CumSum" in skip:
        return
    try:
        yield _make_site(facts, root)
    except Refused as refusal:
        yield Refusal("CumSum", root.outputs[0], str(refusal))


def _make_site(facts: Facts, node: ir.Node) -> Site:
    x, given_axis = map(facts.through_casts, operands(node, 2))
    dtype, axis = facts.dtype(x), facts.integers(given_axis)
    if dtype is None:
        raise Refused("its input's type is unknown")
    if dtype not in ops.FLOAT_TYPES:
        scan = "an integer scan" if dtype.is_integer() else "a scan"
        raise Refused(f"it is {scan}, and no kernel takes {ops.type_name(dtype)}")
    if axis is None:
        raise Refused("its axis is only known at run time")
    flags = {name: node.attributes.get_int(name, 0) for name in ("exclusive", "reverse")}
    # The kernel finds the axis at run time, so the rank need not be known.
    hint = facts.hint(x)
    rank = MOST_RANK if hint is None else len(hint.dims)
    if len(axis) != 1 or not -rank <= axis[0] < rank or set(flags.values()) - {0, 1}:
        raise Refused("its axis or its flags are out of range")
    attributes: dict[str, int | Array] = {"axis": np.array(axis[0], np.int64), **flags}
    return Site("CumSum", "CumSum", (x,), node.outputs[0], dtype, attributes)
