"""An embedding lookup, in a projection's packed weights or in a 16-bit table of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.families.projection import linear
from glufuse.families.projection.site import matrix_attributes, packed_spec
from glufuse.families.projection.strips import in_strips
from glufuse.fusion.options import Options
from glufuse.fusion.probe import Probe
from glufuse.fusion.site import Inputs, NodeSpec, Pool, Sample, Shape, Site, short_shape
from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.facts import Facts
from glufuse.graph.shapes.known import Array
from glufuse.weights.matrix import Matrix
from glufuse.weights.store import Packed, Store
from glufuse.workspace.plan import Plan

POOL = Pool("Embedding", 4)
# The value of the attribute `format` for a table that is not a packed matrix.
TABLE_FORMAT = "table"

_SAMPLED_INDICES = 67
# Entries shorter than this are copied by Gather faster than we widen them to float32.
_MIN_K = 256
# A smaller table stays in the cache, so reading half the bytes gains nothing.
_MIN_VALUES = 1 << 21
# Looking up one column of packed weights costs as much as multiplying by a hundred columns, so the
# head must have many for tying to pay.
_MIN_TIED_ENTRIES = 8192


@dataclass(frozen=True, eq=False)
class Embedding(Site):
    IS_EXACT = True

    indices: ir.Value
    index_type: ir.DataType
    result: ir.Value
    dtype: ir.DataType
    matrix: Matrix  # its columns are the table's rows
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

    def spec(self, store: Store) -> NodeSpec:
        if self.is_tied:
            packed = store.matrix(self.matrix)
        else:
            table = store.table(self.matrix.stored[0].transpose())
            packed = Packed({"table": table}, table.dtype)
        attributes = matrix_attributes(self.matrix, 0)
        attributes["weight_type"] = int(self.dtype)
        attributes["format"] = self.matrix.format_name if self.is_tied else TABLE_FORMAT
        roles = ["indices", *packed.parts]
        return packed_spec(POOL, attributes, roles, dict(packed.parts), self.matrices, [packed])

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        return {"indices": operands[0]}

    def needs_float32(self, facts: Facts) -> bool:
        return self.dtype != ops.FLOAT32

    def plan(self, facts: Facts, options: Options) -> Plan:
        return Plan(1, "indices", None, 0, 0, 0)

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        indices, *parts = inputs.values()
        if self.is_tied:
            rows = self.matrix.look_up(op, indices, parts)
        else:
            rows = op.widen_weights(op.Gather(parts[0], indices), parts[0].dtype)
        # A function must not end in a Cast (see `Body.narrow`). This Cast survives ONNX Runtime's
        # optimizer and an Identity would not, so a Sum of one input follows it.
        return [op.Sum(rows)]

    def why_unprofitable(self, facts: Facts) -> str | None:
        if self.is_tied and self.matrix.N < _MIN_TIED_ENTRIES:
            return "its table is too small for the head's gain to pay for a slower lookup"
        if not self.is_tied and self.matrix.K < _MIN_K:
            return "its entries are too short to be widened as fast as they are copied"
        if not self.is_tied and self.matrix.K * self.matrix.N < _MIN_VALUES:
            return "its table stays in the cache, where copying it is as fast as widening it"
        return None

    def strips(self, spec: NodeSpec, probe: Probe) -> list[Sample]:
        samples = []
        for strip in in_strips(self.matrices, spec, probe):
            site = dataclasses.replace(self, matrix=strip.matrix)
            samples.append(Sample(site, strip.spec, strip.probe))
        return samples

    def sample_shape(self, facts: Facts) -> Shape:
        return short_shape(facts, self.indices, -1, _SAMPLED_INDICES) or (_SAMPLED_INDICES,)

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        count = self.matrix.N
        indices = random.integers(-count, count, shape, self.index_type.numpy())
        indices.flat[:2] = -count, count - 1
        yield {self.indices: indices}


def widen_tables(nodes: Sequence[ir.Node]) -> None:
    """Casts each table ahead of its Gather, so that `restore` gives the table its original type.

    A function body casts only the rows that it has looked up.
    """
    for lookup in nodes:
        readers = lookup.outputs[0].consumers()
        if lookup.op_type == "Gather" and [reader.op_type for reader in readers] == ["Cast"]:
            cast = ir.node("Cast", lookup.inputs[:1], dict(readers[0].attributes))
            cast.outputs[0].name = f"{lookup.outputs[0].name}.table"
            assert lookup.graph is not None
            lookup.graph.insert_before(lookup, cast)
            lookup.replace_input_with(0, cast.outputs[0])
