"""What every kind of attention shares: its plan, and when it pays."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from glufuse.families.attention.plan import KIND, STEP, plan_attention, workspace
from glufuse.fusion.options import Options
from glufuse.fusion.site import Site
from glufuse.graph import ops
from glufuse.graph.facts import Facts
from glufuse.workspace.plan import Plan

# The check's samples grow with these. No known model comes near them.
MAX_HEADS, MAX_HEAD_VALUES = 512, 1 << 15
# For samples, as (queries, keys): one query on several parts, and several tiles of each.
SAMPLED_LENGTHS = ((1, 261), (53, 133))


class AttentionSite(Site):
    presents: tuple[ir.Value, ...]  # the keys and values with the new ones appended, or none
    result: ir.Value

    @property
    def kind(self) -> str:
        return KIND

    @property
    @abstractmethod
    def by_role(self) -> Mapping[str, ir.Value]:
        """Its operands."""

    @property
    @abstractmethod
    def depths(self) -> Sequence[int]:
        """Of a key and of a value."""

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return tuple(self.by_role.values())

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return (self.result, *self.presents)

    def place(self, facts: Facts) -> ir.Value:
        return self.result

    @functools.cached_property  # since the rewrite takes the outputs' place from them
    def has_16_bit_cache(self) -> bool:
        """A cache that the caller holds is really float16. ONNX Runtime may widen any other."""
        is_held = any(present.is_graph_output() for present in self.presents)
        return self.dtype == ops.FLOAT16 and is_held

    def needs_float32(self, facts: Facts) -> bool:
        return self.dtype != ops.FLOAT32

    def plan(self, facts: Facts, options: Options) -> Plan:
        return plan_attention(self._request([None, *self.depths], options))

    @property
    def min_workspace(self) -> int:
        return workspace(STEP, *self.depths)
