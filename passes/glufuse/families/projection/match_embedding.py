"""Matches embeddings whose table a projection packs, or whose float32 table fits 16 bits."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterator

import onnx_ir as ir

from glufuse.families.projection.embedding import Embedding
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts
from glufuse.graph.refusals import Refused
from glufuse.weights import FORMATS
from glufuse.weights.matrix import Lookup, Matrix
from glufuse.weights.store import Store

_LOOKUPS = {op for matrix_format in FORMATS for op in matrix_format.LOOKUPS}
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


def find(
    facts: Facts, store: Store, packed: Collection[Matrix], claimed: Container[ir.Node]
) -> Iterator[Embedding]:
    for node in facts.nodes:
        if op_name(node) not in _LOOKUPS or node in claimed or len(node.outputs) != 1:
            continue
        try:
            lookup = _read_in_any_format(facts, node)
        except Refused:
            continue
        if lookup is None:
            continue
        matrix, result = lookup.matrix, node.outputs[0]
        indices = facts.through_casts(lookup.indices)
        dtype, index_type = facts.dtype(result), facts.dtype(indices)
        if dtype is None or dtype not in ops.FLOAT_TYPES:
            continue
        if index_type is None or index_type not in _INDEX_TYPES or facts.is_constant(indices):
            continue
        tied = _find_tied_matrix(store, matrix, packed)
        if tied or _fits_16_bits(store, matrix):
            yield Embedding(indices, index_type, result, dtype, tied or matrix, tied is not None)


def _read_in_any_format(facts: Facts, node: ir.Node) -> Lookup | None:
    for matrix_format in FORMATS:
        if op_name(node) not in matrix_format.LOOKUPS:
            continue
        if lookup := matrix_format.read_lookup(facts, node):
            return lookup
    return None


def _find_tied_matrix(store: Store, table: Matrix, packed: Collection[Matrix]) -> Matrix | None:
    for matrix in packed:
        if matrix.original == table:
            return matrix
    for matrix in packed:
        if matrix.repeats(table) and not store.matrix(matrix).is_rounded:
            return matrix
    return None


def _fits_16_bits(store: Store, matrix: Matrix) -> bool:
    table = matrix.stored[0]
    return table.dtype == ops.FLOAT32 and store.narrowest_type(table) != ops.FLOAT32
