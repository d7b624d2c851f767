"""The interface of a family of fusions, and the ordered list that holds them."""

from __future__ import annotations

import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from glufuse.errors import GlufuseError
from glufuse.fusion.op_info import OpInfo, StockOp
from glufuse.fusion.options import Options
from glufuse.fusion.search import Search
from glufuse.fusion.site import Site
from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.facts import Facts
from glufuse.graph.refusals import Refusal
from glufuse.session_options import Effect, Effects
from glufuse.workspace.plan import Bounds, LiveBuffers, Plan, PlanRequest

# A decomposition records a compound op as simpler nodes, and returns their results by the index of
# the output that each replaces. It returns None to leave the op whole, before it records any node.
Decomposition = Callable[[Facts, Options, Body, ir.Node], dict[int, ir.Value] | None]
# A reference rule computes an op in float64, for the check. It takes the attributes, and then each
# input as an Estimate or an array.
ReferenceRule = Callable[..., Any]

_EMPTY: Mapping[Any, Any] = types.MappingProxyType({})


class Family(ABC):
    """A group of related fusions, with all that the generic code needs to know about them.

    A family finds sites, plans their workspace, and describes the ops that replace them. It takes
    part in the pass once it is listed in `glufuse.families.FAMILIES`.
    """

    # The names of its kinds of site, as --skip, the help and the report show them.
    kinds: tuple[str, ...]
    # Its ops in glufuse's domain, by exact name.
    ops: Mapping[str, OpInfo]
    # The float64 rules, by op name, for the ops in its sites that check/standard_ops.py lacks.
    reference: Mapping[str, ReferenceRule] = _EMPTY
    # The ops of ONNX and ONNX Runtime that it fuses or could fuse, by op name. The report lists
    # each such node that stays unfused.
    stock_ops: Mapping[str, StockOp] = _EMPTY
    # The ops that hold parts of several sites, by op name. They are decomposed while the pass
    # matches, and put back if no part is fused.
    compound_ops: Mapping[str, Decomposition] = _EMPTY
    # For an effect of a session option, the kind that is skipped because its kernels cannot follow
    # that option.
    skipped_for: Mapping[Effect, str] = _EMPTY

    # The element types that `glufuse.tiling` accepts for it. The first is the command's default.
    dtypes: tuple[str, ...] = ("float32", "float16", "bfloat16")
    # The boolean keywords of `glufuse.tiling` that it reads from `PlanRequest.flags`.
    plan_flags: tuple[str, ...] = ()
    # For the help: the names of the axes of `PlanRequest.shape`, for each kind whose plan does not
    # simply take a tensor's shape.
    shape_axes: Mapping[str, Sequence[str]] = _EMPTY

    @abstractmethod
    def match(self, search: Search) -> Iterator[Site | Refusal]:
        """Yields its sites, and a refusal for each near miss, without changing the model.

        `search` holds the sites of the families before it.
        """

    @abstractmethod
    def plan(self, request: PlanRequest) -> Plan:
        """Chooses the tile and the workspace of one node, for the request's target and budget."""

    @abstractmethod
    def bounds(self, request: PlanRequest) -> Bounds:
        """Returns the minimum workspace that a node can run in, and the maximum that it can use."""

    def live_buffers(self, request: PlanRequest) -> LiveBuffers:
        """Returns how the maximum workspace grows with the input. By default it does not grow."""
        raise GlufuseError(f"the workspace of {request.kind} does not grow with its input")

    def shape_for_bounds(self, shape: Sequence[int], dtype: str) -> Sequence[int]:
        """Converts a shape as `plan` takes it to the shape that `bounds` takes."""
        return shape

    def match_leftovers(self, facts: Facts, original: Collection[ir.Node]) -> Iterator[Site]:
        """Yields sites among the nodes that its own fusions have added, in the graph's order.

        It is called once, after the last round. These sites are planned and checked like any
        others, but the report does not list them, since the original model has no such place.
        As in the hooks below, `facts` date from before the latest edits.
        """
        return iter(())

    # The hooks below may edit the model. Their `facts` date from before the latest edits, so a hook
    # that needs current ones calls `facts.renewed()`.

    def after_round(self, facts: Facts) -> None:  # noqa: B027
        """Called after each round of the pass that fused some of its sites."""

    def after_pass(self, facts: Facts, original: Collection[ir.Node]) -> None:  # noqa: B027
        """Called once after the last round, if any of its sites was fused.

        `original` holds the nodes that the model had before the pass.
        """

    def round_activations(self, model: ir.Model) -> bool:
        """Called for `--accuracy-level 4` after the pass, to set it on the stock ops that are left.

        Returns whether it changed a node.
        """
        return False

    def before_unpacking(self, inlined: Sequence[ir.Node]) -> None:  # noqa: B027
        """Called by `restore` with the nodes of all inlined bodies, before it folds constants."""

    def after_restore(self, facts: Facts) -> None:  # noqa: B027
        """Called at the end of `restore`, if the model had some of this family's nodes."""


class Families:
    """The families in the order in which they match, with their tables of ops merged."""

    def __init__(self, *members: Family) -> None:
        self._members = members
        self._by_kind = {kind: family for family in members for kind in family.kinds}
        self.kinds = tuple(sorted(self._by_kind))
        self.ops: dict[str, OpInfo] = {}
        self.stock_ops: dict[str, StockOp] = {}
        for family in members:
            self.ops.update(family.ops)
            self.stock_ops.update(family.stock_ops)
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
        """Describes a fused node. Returns None for other nodes, and for ops this release lacks."""
        return self.ops.get(node.op_type) if node.domain == ops.DOMAIN else None

    def facts(self, model: ir.Model) -> Facts:
        return Facts(model, self.shape_rules)

    def kinds_skipped_for(self, effects: Effects) -> dict[str, str]:
        """Maps each kind that must stay unfused in a session to the option that is the cause."""
        skipped = {}
        for family in self:
            for effect, kind in family.skipped_for.items():
                if effect in effects:
                    skipped[kind] = effects[effect]
        return skipped

    def could_round(self, model: ir.Model) -> bool:
        """Whether `--accuracy-level 4` would change one of the fused nodes."""
        nodes = model.graph.all_nodes()
        return any(info.could_round(node) for node in nodes if (info := self.info(node)))

    def holds_legacy_ops(self, model: ir.Model) -> bool:
        return any(info.is_legacy for node in model.graph.all_nodes() if (info := self.info(node)))

    def find_conflict(self, model: ir.Model, effects: Effects) -> str | None:
        """Returns the name of a session option that one of the fused nodes ignores, or None."""
        for node in model.graph.all_nodes():
            info = self.info(node)
            for effect, option in effects.items():
                if info and info.ignores(node, effect):
                    return option
        return None
