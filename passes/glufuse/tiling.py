"""The public workspace model: bounds and plans for one op. It is pure arithmetic.

docs/workspace.md gives each kind's shape and flags.
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence

from glufuse.errors import GlufuseError
from glufuse.families import FAMILIES
from glufuse.fusion.family import Family
from glufuse.workspace.plan import Bounds, LiveBuffers, Plan, PlanRequest
from glufuse.workspace.targets import find_target

__all__ = ["Bounds", "LiveBuffers", "Plan", "live_buffers", "plan", "workspace_bounds"]


def plan(
    op: str,
    shape: Sequence[int | None],
    dtype: str,
    *,
    target: str = "cpu",
    workspace_budget: int | None = None,
    **flags: bool,
) -> Plan:
    """Plan one node of the kind `op`. None in `shape` is a dynamic size."""
    family, chosen = _family(op, dtype, flags), find_target(target)
    if dtype == "bfloat16" and not chosen.has_bfloat16:
        raise GlufuseError(f"{target} has no bfloat16")
    if any(size is not None and size < 1 for size in shape):
        raise GlufuseError(f"shape {list(shape)} is empty; every size must be at least 1")
    return family.plan(PlanRequest(op, shape, dtype, chosen, workspace_budget, flags))


def workspace_bounds(op: str, shape: Sequence[int], dtype: str, **flags: bool) -> Bounds:
    """Return the minimum scratch that `op` needs on this shape, and the maximum that it can use."""
    family = _family(op, dtype, flags)
    if not all(isinstance(size, numbers.Integral) for size in shape):
        raise GlufuseError(f"shape {list(shape)} has a dynamic dimension; bounds need sizes")
    sizes = [int(size) for size in shape]
    if any(size < 1 for size in sizes):
        raise GlufuseError(f"shape {sizes} is empty or dynamic; every size must be at least 1")
    return family.bounds(PlanRequest(op, sizes, dtype, flags=flags))


def live_buffers(op: str, dtype: str, **flags: bool) -> LiveBuffers:
    """How `workspace_bounds(...).max` grows with the input."""
    return _family(op, dtype, flags).live_buffers(PlanRequest(op, (), dtype, flags=flags))


def _family(op: str, dtype: str, flags: Mapping[str, bool]) -> Family:
    known = {flag for family in FAMILIES for flag in family.plan_flags}
    if unknown := sorted(flags.keys() - known):
        raise TypeError(f"unexpected keyword argument '{unknown[0]}'")
    family = FAMILIES.of_kind(op)
    if dtype not in family.dtypes:
        raise GlufuseError(f"{op} takes {' or '.join(family.dtypes)}, not {dtype}")
    return family
