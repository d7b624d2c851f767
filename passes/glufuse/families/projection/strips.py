"""Splits a site with one wide matrix into strips of columns, for the check to run one by one.

No result depends on another column's weights. Each strip runs on its share of the node's own
packed tensor, against the same columns of the original.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from glufuse.families.projection.site import matrix_attributes
from glufuse.files.strips import Stacked, has_strips, strip_of
from glufuse.fusion.probe import Constant, Probe
from glufuse.fusion.site import NodeSpec
from glufuse.weights.layout import PANEL, ceil_div
from glufuse.weights.matrix import Matrix

# These ops refer to columns by index, so they would go wrong on a strip.
_SLICING_OPS = ("Slice", "Split", "SplitToSequence")


class Strip(NamedTuple):
    matrix: Matrix
    spec: NodeSpec
    probe: Probe


def in_strips(matrices: Sequence[Matrix], spec: NodeSpec, probe: Probe) -> list[Strip]:
    """Returns the strips, or an empty list if checking them would not cover the whole node."""
    stacks = [
        (role, tensor) for role, tensor in spec.weights.items() if isinstance(tensor, Stacked)
    ]
    if not stacks or len(matrices) > 1 or not _can_split(matrices[0], probe):
        return []
    ((role, stack),) = stacks
    K, N, stated = matrices[0].K, matrices[0].N, spec.attributes
    if [stated["K_0"], stated["N_0"], *np.ravel(stated["shape_0"])] != [K, N] * 2:
        return []
    if stated.get("biased_0") and spec.weights["bias_0"].shape.numpy() != (N,):
        return []
    # An entry of the first axis is one column in an embedding table, or else a whole panel.
    entry_columns = 1 if len(stack.shape) == 2 else PANEL
    if stack.shape[0] != ceil_div(N, entry_columns):
        return []
    strips, start = [], 0
    for part in stack.parts:
        columns = range(start, min(start + part.shape.numpy()[0] * entry_columns, N))
        constants = tuple(_narrow_constant(each, N, columns) for each in probe.constants)
        matrix = dataclasses.replace(matrices[0], columns=columns)
        narrow = _narrow_spec(spec, matrix, {role: part})
        strips.append(Strip(matrix, narrow, dataclasses.replace(probe, constants=constants)))
        start = columns.stop
    return strips


def _can_split(matrix: Matrix, probe: Probe) -> bool:
    """Whether the original nodes can be run on a strip of the columns.

    The axis of the columns is recognised by its size, so K and N must differ.
    """
    if matrix.K == matrix.N or any(step.op in _SLICING_OPS for step in probe.steps):
        return False
    sizes = sorted([matrix.K, matrix.N])
    return any(
        each.stored and has_strips(each.stored.tensor) and sorted(each.stored.shape) == sizes
        for each in probe.constants
    )


def _narrow_constant(constant: Constant, N: int, columns: range) -> Constant:
    stored = constant.stored
    if stored and has_strips(stored.tensor) and N in stored.shape:
        strip = strip_of(stored.tensor, stored.shape.index(N), columns)
        return dataclasses.replace(constant, read=lambda: stored.convert(strip.numpy()))
    array = constant.read()
    if array.shape[-1:] == (N,):
        array = array[..., columns.start : columns.stop]
    return dataclasses.replace(constant, read=lambda: array)


def _narrow_spec(spec: NodeSpec, matrix: Matrix, parts: dict[str, ir.TensorProtocol]) -> NodeSpec:
    weights = {**spec.weights, **parts}
    if spec.attributes.get("biased_0"):
        bias = weights["bias_0"].numpy()
        weights["bias_0"] = ir.tensor(bias[matrix.columns.start : matrix.columns.stop])
    attributes = {**spec.attributes, **matrix_attributes(matrix, 0)}
    return dataclasses.replace(spec, attributes=attributes, weights=weights)
