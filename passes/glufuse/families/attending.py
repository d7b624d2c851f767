"""What every kind of attention shares: its plan, and when it pays."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from glufuse import ops, tiling
from glufuse.facts import Facts
from glufuse.families.site import Site
from glufuse.options import Options
from glufuse.tiling.attention import KIND

# The check's samples grow with these. No known model comes near them.
MOST_HEADS, MOST_HEAD_VALUES = 512, 1 << 15
# For samples, as (queries, keys): one query on several parts, and several tiles of each.
SAMPLED_LENGTHS = ((1, 261), (53, 133))


class Attending(Site):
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

    def plan(self, facts: Facts, options: Options) -> tiling.Plan:
        return self._plan([None, *self.depths], options)
