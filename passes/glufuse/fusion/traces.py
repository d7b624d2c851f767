"""What is carried from the original model to the fused one, across all rounds of the pass."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from glufuse.fusion import records
from glufuse.fusion.outputs import state_outputs
from glufuse.fusion.site import Site
from glufuse.fusion.stale import forget_stale_sizes
from glufuse.graph.editing import constant_names
from glufuse.graph.facts import Facts


class Traces:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._constants = set(constant_names(model))
        self._read_by_sites: set[str | None] = set()
        self._has_sites = False

    def note(self, facts: Facts, sites: Sequence[Site]) -> None:
        """Updates the declared shapes, and notes which constants these sites read.

        Call it just before the sites are replaced.
        """
        if not sites:
            return
        forget_stale_sizes(self._model, facts)
        if not self._has_sites:  # while the model is still the original
            state_outputs(self._model, facts.fused_shapes)
        self._has_sites = True
        for site in sites:
            for node in facts.between(site.operands, *site.outputs):
                inputs = (value for value in node.inputs if value and value not in site.operands)
                self._read_by_sites.update(value.name for value in inputs)

    def finish(self) -> None:
        """Records in the model which of the original's constants the fused nodes have absorbed."""
        model = self._model
        gone = self._constants.difference(constant_names(model))
        records.add_absorbed_constants(model, gone | self._constants & self._read_by_sites)
