"""What the caller may choose, validated once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from glufuse import ops
from glufuse.errors import GlufuseError
from glufuse.tiling.targets import Target, find_target

_ROUNDED_TYPES = {"bfloat16": ops.BFLOAT16, "float16": ops.FLOAT16}


@dataclass(frozen=True)
class Options:
    everywhere: bool
    skip: frozenset[str]
    target: Target
    workspace_budget: int | None
    dims: Mapping[str, int]
    weights: ir.DataType | None


def make_options(
    *,
    everywhere: bool = False,
    skip: Iterable[str] = (),
    target: str = "cpu",
    workspace_budget: int | None = None,
    dims: Mapping[str, int] | None = None,
    weights: str | None = None,
) -> Options:
    kinds = frozenset([skip] if isinstance(skip, str) else skip)
    if unknown := sorted(kinds - set(ops.KINDS)):
        raise GlufuseError(f"cannot skip '{unknown[0]}': the kinds are {', '.join(ops.KINDS)}")
    if workspace_budget is not None and workspace_budget < 0:
        raise GlufuseError(f"the workspace budget is {workspace_budget}; it cannot be negative")
    for name, size in (dims or {}).items():
        if size < 1:
            raise GlufuseError(f"dimension '{name}' is bounded by {size}; the least bound is 1")
    if weights is not None and weights not in _ROUNDED_TYPES:
        raise GlufuseError(f"weights can be rounded to bfloat16 or float16, not '{weights}'")
    rounded = _ROUNDED_TYPES[weights] if weights else None
    return Options(
        everywhere, kinds, find_target(target), workspace_budget, dict(dims or {}), rounded
    )
