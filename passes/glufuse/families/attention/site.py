"""The base class of attention sites, which share their outputs, types and plan."""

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

# The check's samples grow with the number of heads and with heads * head_dim, so both are limited.
# No known model comes near these limits.
MAX_HEADS, MAX_HIDDEN_SIZE = 512, 1 << 15
# The (queries, keys) of the check's samples: one query whose keys are split into several parts, and
# several tiles of both queries and keys.
SAMPLED_LENGTHS = ((1, 261), (53, 133))


class AttentionSite(Site):
    presents: tuple[ir.Value, ...]  # present_key and present_value, or empty without a cache
    result: ir.Value

    @property
    def kind(self) -> str:
        return KIND

    @property
    @abstractmethod
    def by_role(self) -> Mapping[str, ir.Value]:
        """The site's operands, keyed by their input role."""

    @property
    @abstractmethod
    def head_dims(self) -> Sequence[int]:
        """The head_dim of the keys and the head_dim of the values."""

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return tuple(self.by_role.values())

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return (self.result, *self.presents)

    def place(self, facts: Facts) -> ir.Value:
        return self.result

    # Cached, because after the rewrite the presents are no longer graph outputs.
    @functools.cached_property
    def has_16_bit_cache(self) -> bool:
        """Whether the KV cache is a float16 output of the graph.

        Such a cache really is float16. ONNX Runtime may widen any other to float32.
        """
        is_held = any(present.is_graph_output() for present in self.presents)
        return self.dtype == ops.FLOAT16 and is_held

    def needs_float32(self, facts: Facts) -> bool:
        return self.dtype != ops.FLOAT32

    def plan(self, facts: Facts, options: Options) -> Plan:
        return plan_attention(self._request([None, *self.head_dims], options))

    @property
    def min_workspace(self) -> int:
        return workspace(STEP, *self.head_dims)
