"""The keywords that a caller may give, and their validation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypedDict, Unpack

import onnx_ir as ir

from glufuse.errors import GlufuseError
from glufuse.families import FAMILIES
from glufuse.fusion.options import SELECTION, Options
from glufuse.graph import ops
from glufuse.workspace.targets import CPU, find_target

_ROUNDED_TYPES = {"bfloat16": ops.BFLOAT16, "float16": ops.FLOAT16}


class Keywords(TypedDict, total=False):
    """The keyword arguments of `optimize` and `FusePass`.

    Attributes:
        everywhere: Fuse each legal site, also where that is not expected to pay.
        skip: Kinds to leave alone, such as "MLP".
        target: "cpu", "ascend910b", "ascend310p" or "ascend950".
        workspace_budget: The maximum scratch memory for one worker, in bytes.
        dims: Upper bounds of symbolic dimensions, for planning. The model's shapes stay dynamic.
        weights: "bfloat16" or "float16", to round the projections that no 16-bit type holds.
        precision: "int16", to multiply float weights as 16-bit integers. Results then change.
        accuracy_level: 4, to round the activations of quantized weights to 8 bits. Results then
            change.
        logits: "last", to make a decoder return only the logits of its last real token.
        unpad: Do no work for the tokens that the attention mask hides. Their results become zeros.
    """

    everywhere: bool
    skip: Iterable[str]
    target: str
    workspace_budget: int | None
    dims: Mapping[str, int] | None
    weights: str | None
    precision: str | None
    accuracy_level: int | None
    logits: str | None
    unpad: bool


def parse_options(**given: Unpack[Keywords]) -> Options:
    if unknown := sorted(given.keys() - Keywords.__optional_keys__):
        raise TypeError(f"unexpected keyword argument '{unknown[0]}'")
    weights = _rounded_type(given.get("weights"))
    return Options(
        everywhere=given.get("everywhere", False),
        skip=_kinds(given.get("skip", ())),
        target=find_target(given.get("target", CPU.name)),
        workspace_budget=_budget(given.get("workspace_budget")),
        dims=_bounds(given.get("dims") or {}),
        weights=weights,
        precision=_precision(given.get("precision"), weights),
        accuracy_level=_accuracy_level(given.get("accuracy_level")),
        logits=_logits(given.get("logits")),
        unpad=bool(given.get("unpad")),
    )


def _kinds(skip: Iterable[str]) -> frozenset[str]:
    kinds = frozenset([skip] if isinstance(skip, str) else skip)
    known = (*FAMILIES.kinds, SELECTION)
    if unknown := sorted(kinds.difference(known)):
        raise GlufuseError(f"cannot skip '{unknown[0]}': the kinds are {', '.join(known)}")
    return kinds


def _budget(budget: int | None) -> int | None:
    if budget is not None and budget < 0:
        raise GlufuseError(f"the workspace budget is {budget}; it cannot be negative")
    return budget


def _bounds(dims: Mapping[str, int]) -> dict[str, int]:
    for name, size in dims.items():
        if size < 1:
            raise GlufuseError(f"dimension '{name}' is bounded by {size}; the least bound is 1")
    return dict(dims)


def _rounded_type(name: str | None) -> ir.DataType | None:
    if name is not None and name not in _ROUNDED_TYPES:
        raise GlufuseError(f"weights can be rounded to bfloat16 or float16, not '{name}'")
    return _ROUNDED_TYPES[name] if name else None


def _precision(name: str | None, weights: ir.DataType | None) -> str | None:
    if name not in (None, ops.INT16_PRECISION):
        raise GlufuseError(f"the only precision is {ops.INT16_PRECISION}, not '{name}'")
    if name and weights:
        raise GlufuseError("precision and weights both round the weights; choose one of them")
    return name


def _accuracy_level(level: int | None) -> int | None:
    if level not in (None, ops.INTEGER_ACCURACY_LEVEL):
        raise GlufuseError(
            f"the only accuracy level is {ops.INTEGER_ACCURACY_LEVEL}, not {level!r}"
        )
    return level


def _logits(name: str | None) -> str | None:
    if name not in (None, "last"):
        raise GlufuseError(f"the only choice of logits is 'last', not {name!r}")
    return name
