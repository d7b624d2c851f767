"""Changes the arithmetic of a site's products where the caller's options ask for that."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeVar

import onnx_ir as ir

from glufuse import library
from glufuse.families.projection.site import ProjectionSite
from glufuse.fusion.options import Options
from glufuse.graph import ops
from glufuse.graph.facts import Facts
from glufuse.session_options import Effect
from glufuse.weights.codes import Codes
from glufuse.weights.dense import Dense
from glufuse.weights.dequantized import Dequantized
from glufuse.weights.int16 import Int16
from glufuse.weights.matrix import Matrix
from glufuse.weights.store import Store

_SiteT = TypeVar("_SiteT", bound=ProjectionSite)


@dataclasses.dataclass(frozen=True)
class Precision:
    facts: Facts
    options: Options
    store: Store
    imprecise: Mapping[ir.Value, str]  # stored tensors that the check keeps in float, and why

    def applied_to(self, site: _SiteT) -> _SiteT:
        if self._keeps_float_rows(site.matrices[0]):
            return _at_level(site, 0)
        if self.options.accuracy_level and isinstance(site.matrices[0], Codes):
            return _with_8_bit_rows(site)
        if self.options.precision is None or not isinstance(site.matrices[0], Dense):
            return site
        lowered = _with_matrices(site, self.store.int16)
        reason = self._why_float(lowered)
        return dataclasses.replace(site, note=f"stays in float: {reason}") if reason else lowered

    def _keeps_float_rows(self, matrix: Matrix) -> bool:
        effects = self.options.effects
        if isinstance(matrix, Dequantized) and Effect.FLOAT_BEFORE_DEQUANTIZER in effects:
            return True
        return isinstance(matrix, Codes) and Effect.FLOAT_ACTIVATIONS in effects

    def _why_float(self, lowered: ProjectionSite) -> str | None:
        for matrix in lowered.matrices:
            assert isinstance(matrix, Int16)
            if reason := self.imprecise.get(matrix.stored[0].source) or matrix.why_unfit:
                return reason
        return None if self.options.everywhere else lowered.why_unprofitable(self.facts)


def _with_matrices(site: _SiteT, change: Callable[[Matrix], Matrix]) -> _SiteT:
    changed = (dataclasses.replace(p, matrix=change(p.matrix)) for p in site.projections)
    return dataclasses.replace(site, projections=tuple(changed))


def _at_level(site: _SiteT, level: int) -> _SiteT:
    return _with_matrices(site, lambda m: m.at_level(level) if isinstance(m, Codes) else m)


def _with_8_bit_rows(site: _SiteT) -> _SiteT:
    if site.matrices[0].row_group:
        return site
    rounded = _at_level(site, ops.INTEGER_ACCURACY_LEVEL)
    if rounded.matrices[0].row_group:
        return dataclasses.replace(rounded, rounds_more=True)
    return dataclasses.replace(site, note="stays in float: its zero points are floats")


def round_stock_nodes(model: ir.Model) -> bool:
    """Sets accuracy level 4 on ONNX Runtime's own ops that have it. Returns whether any changed."""
    functions = (f.graph for name, f in model.functions.items() if name[0] != ops.DOMAIN)
    level, has_changed = ir.AttrInt64("accuracy_level", ops.INTEGER_ACCURACY_LEVEL), False
    for graph in (model.graph, *functions):
        for node in graph.all_nodes():
            if node.domain == ops.MICROSOFT and node.op_type in library.ops_with(level.name):
                stated = node.attributes.get(level.name)
                has_changed |= stated is None or stated.value != level.value
                node.attributes.add(level)
    return has_changed
