"""The site of an MLP: two projections around an activation, or three around a GLU."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.errors import GlufuseError
from glufuse.families.projection.site import ProjectionSite
from glufuse.fusion.options import Options
from glufuse.fusion.site import Inputs, NodeSpec, Pool
from glufuse.graph.body import Body
from glufuse.graph.facts import Facts
from glufuse.weights.store import Store
from glufuse.workspace.plan import Plan

KIND = "MLP"
POOL = Pool(KIND, 12)


@dataclass(frozen=True, eq=False, kw_only=True)
class Mlp(ProjectionSite):
    # A Reshape of the hidden layer before the activation, as in GPT-2. With one, x has rank 2.
    reshape: ir.Node | None = None

    @property
    def is_gated(self) -> bool:
        return len(self.projections) == 3

    @property
    def kind(self) -> str:
        return KIND

    @property
    def pool(self) -> Pool:
        return POOL

    @property
    def min_workspace(self) -> int:
        return 0 if self.is_gated else super().min_workspace

    @property
    def measured(self) -> Collection[ir.Value]:
        if self.reshape is None or self.activation is None:
            return super().measured
        return [*super().measured, self.reshape.outputs[0], self.activation.result]

    def measure(self, op: Body, value: ir.Value) -> ir.Value:
        if self.reshape is None or value in super().measured:
            return super().measure(op, value)
        rows, hidden = op.entry(op.Shape(self.x), 0), op.integers([self.matrices[0].N])
        byte = ir.tensor(np.zeros(1, np.uint8))
        empty = op.ConstantOfShape(op.Concat(rows, hidden, axis=0), value=byte)
        return op.Shape(op.Reshape(empty, self.reshape.inputs[1], **self.reshape.attributes))

    def spec(self, store: Store) -> NodeSpec:
        if self.is_gated:
            for matrix in self.matrices:
                if reason := store.matrix(matrix).why_unrounded:
                    raise GlufuseError(reason)
        return super().spec(store)

    def plan(self, facts: Facts, options: Options) -> Plan:
        up, *_, down = self.matrices
        shape = [self._rows(facts, options), up.K, up.N, down.N]
        return self._plan_products(shape, options)

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        x, last = self._record_input(op, inputs), len(self.projections) - 1
        gate_and_value = [self._record_projection(op, x, inputs, index) for index in range(last)]
        hidden = self._record_activation(op, *gate_and_value)
        return [self._record_output(op, self._record_projection(op, hidden, inputs, last), inputs)]
