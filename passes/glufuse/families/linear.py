"""One projection with its activation and residual, or two or three bare ones of one input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from glufuse import tiling
from glufuse.body import Body
from glufuse.facts import Facts
from glufuse.families.projecting import Projecting
from glufuse.families.site import Inputs
from glufuse.options import Options

KIND = "Linear"
MOST_PROJECTIONS = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(Projecting):
    @property
    def kind(self) -> str:
        return KIND

    @property
    def family(self) -> str:
        return KIND if self.has_epilogue else f"{KIND}{len(self.projections)}"

    def plan(self, facts: Facts, options: Options) -> tiling.Plan:
        first, width = self.matrices[0], sum(matrix.width for matrix in self.matrices)
        shape = [self._rows(facts, options), first.depth, width]
        return self._plan_products(shape, options)

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        x = self._record_input(op, inputs)
        results = [self._record_projection(op, x, inputs, n) for n in range(len(self.projections))]
        if not self.has_epilogue:
            return results
        return [op.Add(self._record_activation(op, results[0]), inputs["residual"])]
