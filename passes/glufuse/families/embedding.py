"""Looking rows up in a table: one that a projection has packed, or one that 16 bits hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse import ops, tiling
from glufuse.body import Body
from glufuse.facts import Facts
from glufuse.families import linear
from glufuse.families.projecting import matrix_attributes, packed_form
from glufuse.families.site import Form, Inputs, Shape, Site, short_shape
from glufuse.formats import Matrix
from glufuse.formats.store import Packed, Store
from glufuse.options import Options
from glufuse.shapes.known import Array

_SAMPLED_INDICES = 67
# Shorter entries are copied faster than they are widened.
_LEAST_DEPTH = 256
# Reading a column of packed weights costs as much as multiplying by a hundred.
_LEAST_TIED_ENTRIES = 8192


@dataclass(frozen=True, eq=False)
class Embedding(Site):
    IS_EXACT = True

    indices: ir.Value
    index_type: ir.DataType
    result: ir.Value
    dtype: ir.DataType
    matrix: Matrix  # whose columns are the table's rows
    is_tied: bool

    @property
    def kind(self) -> str:
        return linear.KIND

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return (self.indices,)

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return (self.result,)

    @property
    def matrices(self) -> Sequence[Matrix]:
        return [self.matrix]

    def form(self, store: Store) -> Form:
        if self.is_tied:
            packed = store.matrix(self.matrix)
        else:
            table = store.table(self.matrix.stored[0].transpose())
            packed = Packed({"table": table}, table.dtype)
        attributes = matrix_attributes(self.matrix, 0)
        attributes["weight_type"] = int(self.dtype)
        family, roles = "TiedEmbedding" if self.is_tied else "Embedding", ["indices", *packed.parts]
        return packed_form(family, attributes, roles, dict(packed.parts), self.matrices, [packed])

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        return {"indices": operands[0]}

    def needs_float32(self, facts: Facts) -> bool:
        return self.dtype != ops.FLOAT32

    def plan(self, facts: Facts, options: Options) -> tiling.Plan:
        return tiling.Plan(1, "indices", None, 0, 0, 0)

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        indices, *parts = inputs.values()
        if self.is_tied:
            rows = self.matrix.look_up(op, indices, parts)
        else:
            rows = op.widen_weights(op.Gather(parts[0], indices))
        # As in `Body.narrow`; but this Cast outlasts the optimizer, and an Identity would not.
        return [op.Sum(rows)]

    def why_unprofitable(self, facts: Facts) -> str | None:
        if self.is_tied and self.matrix.width < _LEAST_TIED_ENTRIES:
            return "its table is too small for the head's gain to pay for a slower lookup"
        if not self.is_tied and self.matrix.depth < _LEAST_DEPTH:
            return "its entries are too short to be widened as fast as they are copied"
        return None

    def sample_shape(self, facts: Facts) -> Shape:
        return short_shape(facts, self.indices, -1, _SAMPLED_INDICES) or (_SAMPLED_INDICES,)

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        count = self.matrix.width
        indices = random.integers(-count, count, shape, self.index_type.numpy())
        indices.flat[:2] = -count, count - 1
        yield {self.indices: indices}
