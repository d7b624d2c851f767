"""Linear: one projection with its activation and residual, or up to three of one input."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from glufuse.families.projection.site import ProjectionSite
from glufuse.families.projection.strips import in_strips
from glufuse.fusion.options import Options
from glufuse.fusion.probe import Probe
from glufuse.fusion.site import Inputs, NodeSpec, Pool, Sample
from glufuse.graph.body import Body
from glufuse.graph.facts import Facts
from glufuse.workspace.plan import Plan

KIND = "Linear"
POOL = Pool(KIND, 24)
MAX_PROJECTIONS = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(ProjectionSite):
    @property
    def kind(self) -> str:
        return KIND

    @property
    def pool(self) -> Pool:
        return POOL

    def plan(self, facts: Facts, options: Options) -> Plan:
        K, N = self.matrices[0].K, sum(matrix.N for matrix in self.matrices)
        shape = [self._rows(facts, options), K, N]
        return self._plan_products(shape, options)

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        x = self._record_input(op, inputs)
        results = [self._record_projection(op, x, inputs, n) for n in range(len(self.projections))]
        if not self.has_epilogue:
            return results
        return [self._record_output(op, self._record_activation(op, results[0]), inputs)]

    def strips(self, spec: NodeSpec, probe: Probe) -> list[Sample]:
        if self.output_normalization:  # it needs all the columns
            return []
        samples = []
        for strip in in_strips(self.matrices, spec, probe):
            projection = dataclasses.replace(self.projections[0], matrix=strip.matrix)
            site = dataclasses.replace(self, projections=(projection,))
            samples.append(Sample(site, strip.spec, strip.probe))
        return samples
