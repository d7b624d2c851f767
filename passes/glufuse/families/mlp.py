"""Two projections around an activation, or three around a GLU."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse import tiling
from glufuse.body import Body
from glufuse.errors import GlufuseError
from glufuse.facts import Facts
from glufuse.families.projecting import Projecting
from glufuse.families.site import Form, Inputs
from glufuse.formats.store import Store
from glufuse.options import Options

KIND = "MLP"


@dataclass(frozen=True, eq=False, kw_only=True)
class Mlp(Projecting):
    # Gives the hidden layer another shape for the activation, as in GPT-2. x is then a matrix.
    reshape: ir.Node | None = None

    @property
    def is_gated(self) -> bool:
        return len(self.projections) == 3

    @property
    def kind(self) -> str:
        return KIND

    @property
    def family(self) -> str:
        return f"Gated{KIND}" if self.is_gated else KIND

    @property
    def measured(self) -> Collection[ir.Value]:
        if self.reshape is None or self.activation is None:
            return super().measured
        return [*super().measured, self.reshape.outputs[0], self.activation.result]

    def measure(self, op: Body, value: ir.Value) -> ir.Value:
        if self.reshape is None or value in super().measured:
            return super().measure(op, value)
        rows, hidden = op.entry(op.Shape(self.x), 0), op.integers([self.matrices[0].width])
        byte = ir.tensor(np.zeros(1, np.uint8))
        empty = op.ConstantOfShape(op.Concat(rows, hidden, axis=0), value=byte)
        return op.Shape(op.Reshape(empty, self.reshape.inputs[1], **self.reshape.attributes))

    def form(self, store: Store) -> Form:
        for matrix in self.matrices if self.is_gated else ():
            if reason := store.matrix(matrix).why_unrounded:
                raise GlufuseError(reason)
        return super().form(store)

    def plan(self, facts: Facts, options: Options) -> tiling.Plan:
        up, *_, down = self.matrices
        shape = [self._rows(facts, options), up.depth, up.width, down.width]
        return self._plan_products(shape, options)

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        x, last = self._record_input(op, inputs), len(self.projections) - 1
        gate_and_value = [self._record_projection(op, x, inputs, index) for index in range(last)]
        hidden = self._record_activation(op, *gate_and_value)
        return [op.Add(self._record_projection(op, hidden, inputs, last), inputs["residual"])]
