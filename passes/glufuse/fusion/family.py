"""The interface of a family of fusions, and the ordered list that holds them."""

from __future__ import annotations

import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from glufuse.errors import GlufuseError
from glufuse.fusion.op_info import OpInfo, StockOp
from glufuse.fusion.search import Search
from glufuse.fusion.site import Site
from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.facts import Facts
from glufuse.graph.refusals import Refusal
from glufuse.session_options import Effect, Effects
from glufuse.workspace.plan import Bounds, LiveBuffers, Plan, PlanRequest

# Records the meaning of a compound op, and returns its outputs by index. None leaves it whole.
Decomposition = Callable[[Body, ir.Node], dict[int, ir.Value] | None]
# Computes an op in float64. It takes the attributes, then each input as an Estimate or an array.
ReferenceRule = Callable[..., Any]

_EMPTY: Mapping[Any, Any] = types.MappingProxyType({})


class Family(ABC):
    kinds: tuple[str, ...]  # for --skip, the help and the report
    ops: Mapping[str, OpInfo]  # by exact name
    # By op name, for the ops that its sites hold and check/standard_ops.py lacks.
    reference: Mapping[str, ReferenceRule] = _EMPTY
    # The ops that it fuses or could, which the report must not pass over.
    stock_ops: Mapping[str, StockOp] = _EMPTY
    # The ops that hold parts of several sites, and are decomposed while the pass matches.
    compound_ops: Mapping[str, Decomposition] = _EMPTY
    # A kind whose kernels cannot follow a session option that has this effect.
    skipped_for: Mapping[Effect, str] = _EMPTY

    dtypes: tuple[str, ...] = ("float32", "float16", "bfloat16")  # the first is the default
    plan_flags: tuple[str, ...] = ()
    shape_axes: Mapping[str, Sequence[str]] = _EMPTY  # of a kind that is not planned for a tensor

    @abstractmethod
    def match(self, search: Search) -> Iterator[Site | Refusal]:
        """Finds its sites, without changing the model. It sees those of earlier families."""

    @abstractmethod
    def plan(self, request: PlanRequest) -> Plan: ...

    @abstractmethod
    def bounds(self, request: PlanRequest) -> Bounds: ...

    def live_buffers(self, request: PlanRequest) -> LiveBuffers:
        raise GlufuseError(f"the workspace of {request.kind} does not grow with its input")

    def shape_for_bounds(self, shape: Sequence[int], dtype: str) -> Sequence[int]:
        """The shape that `bounds` takes, from the one that `plan` takes."""
        return shape

    # These may edit the model. The facts are those from before the edits, so they renew them.

    def after_round(self, facts: Facts) -> None:  # noqa: B027
        """Called after each round of the pass that fused some of its sites."""

    def after_pass(self, facts: Facts, original: Collection[ir.Node]) -> None:  # noqa: B027
        """Called once if any of its sites was fused. `original` are the input model's nodes."""

    def before_unpacking(self, inlined: Sequence[ir.Node]) -> None:  # noqa: B027
        """Called by `restore` with the nodes of all bodies, before it folds their constants."""

    def after_restore(self, facts: Facts) -> None:  # noqa: B027
        """Called by `restore` last, if the model had some of its nodes."""


class Families:
    """In the order in which they match."""

    def __init__(self, *members: Family) -> None:
        self._members = members
        self._by_kind = {kind: family for family in members for kind in family.kinds}
        self.kinds = tuple(sorted(self._by_kind))
        self.ops: dict[str, OpInfo] = {}
        self.stock_ops: dict[str, StockOp] = {}
        self.compound_ops: dict[str, Decomposition] = {}
        for family in members:
            self.ops.update(family.ops)
            self.stock_ops.update(family.stock_ops)
            self.compound_ops.update(family.compound_ops)
        self.shape_rules = {name: info.infer for name, info in self.ops.items()}

    def __iter__(self) -> Iterator[Family]:
        return iter(self._members)

    def of_kind(self, kind: str) -> Family:
        if kind not in self._by_kind:
            raise GlufuseError(f"unknown op '{kind}': the ops are {', '.join(self.kinds)}")
        return self._by_kind[kind]

    def with_kinds(self, kinds: Iterable[str]) -> list[Family]:
        wanted = set(kinds)
        return [family for family in self if not wanted.isdisjoint(family.kinds)]

    def info(self, node: ir.Node) -> OpInfo | None:
        """None unless the node is one of ours that this release knows."""
        return self.ops.get(node.op_type) if node.domain == ops.DOMAIN else None

    def facts(self, model: ir.Model) -> Facts:
        return Facts(model, self.shape_rules)

    def kinds_skipped_for(self, effects: Effects) -> dict[str, str]:
        """The kinds that must stay unfused in a session, each with the option that is the cause."""
        skipped = {}
        for family in self:
            for effect, kind in family.skipped_for.items():
                if effect in effects:
                    skipped[kind] = effects[effect]
        return skipped

    def find_conflict(self, model: ir.Model, effects: Effects) -> str | None:
        """The name of a session option that one of the model's fused nodes does not follow."""
        for node in model.graph.all_nodes():
            info = self.info(node)
            for effect, option in effects.items():
                if info and info.ignores(node, effect):
                    return option
        return None
