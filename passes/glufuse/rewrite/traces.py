"""What is carried from the original model to the fused one, across all turns of the pass."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from glufuse import records
from glufuse.facts import Facts
from glufuse.families.site import Site
from glufuse.graphs import constant_names
from glufuse.rewrite.borders import shield_borders
from glufuse.rewrite.outputs import state_outputs
from glufuse.rewrite.stale import forget_stale_sizes


class Traces:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._nodes = set(model.graph.all_nodes())
        self._constants = set(constant_names(model))
        self._read_by_sites: set[str | None] = set()
        self._has_sites = self._has_regions = False

    def note(self, facts: Facts, sites: Sequence[Site]) -> None:
        """Call it just before these sites are replaced."""
        if not sites:
            return
        forget_stale_sizes(self._model, facts)
        if not self._has_sites:  # while the model is still the original
            state_outputs(self._model)
        self._has_sites = True
        for site in sites:
            self._has_regions |= bool(site.OUTPUT_AXES)
            for node in facts.between(site.operands, *site.outputs):
                inputs = (value for value in node.inputs if value and value not in site.operands)
                self._read_by_sites.update(value.name for value in inputs)

    def finish(self) -> None:
        model = self._model
        gone = self._constants.difference(constant_names(model))
        records.add_absorbed_constants(model, gone | self._constants & self._read_by_sites)
        if self._has_regions:
            shield_borders(model, Facts(model), self._nodes)
