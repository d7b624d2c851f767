"""A site of one wide matrix, as several that each have a strip of its columns.

No result depends on another column's weights. Each strip runs on its share of the node's own
packed tensor, against the same columns of the original.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx_ir as ir

from glufuse.check.probes import Constant, Probe
from glufuse.families.embedding import Embedding
from glufuse.families.linear import Linear
from glufuse.families.projecting import matrix_attributes
from glufuse.files.strips import Stacked, has_strips, strip_of
from glufuse.rewrite.nodes import Replacement, as_stated
from glufuse.tiling.gemm import PANEL

# These name columns by their number.
_CUTS = ("Slice", "Split", "SplitToSequence")


def in_strips(replacement: Replacement, probe: Probe) -> list[tuple[Replacement, Probe]]:
    """Empty unless the strips stand for the whole node."""
    site, weights = replacement.site, replacement.form.weights
    stacks = [(role, tensor) for role, tensor in weights.items() if isinstance(tensor, Stacked)]
    if not stacks or not isinstance(site, Linear | Embedding) or not _divides(site, probe):
        return []
    ((role, stack),) = stacks
    depth, width = site.matrices[0].depth, site.matrices[0].width
    stated = replacement.form.attributes
    if [stated["depth_0"], stated["width_0"], *np.ravel(stated["shape_0"])] != [depth, width] * 2:
        return []
    if stated.get("biased_0") and weights["bias_0"].shape.numpy() != (width,):
        return []
    entry_columns = 1 if len(stack.shape) == 2 else PANEL  # of a table, or of packed panels
    if stack.shape[0] != -(-width // entry_columns):
        return []
    strips, start = [], 0
    for part in stack.parts:
        columns = range(start, min(start + part.shape.numpy()[0] * entry_columns, width))
        constants = tuple(_narrow_constant(each, width, columns) for each in probe.constants)
        narrow = _narrow_node(replacement, site, {role: part}, columns)
        strips.append((narrow, dataclasses.replace(probe, constants=constants)))
        start = columns.stop
    return strips


def _divides(site: Linear | Embedding, probe: Probe) -> bool:
    """The columns' axis is known by its size."""
    matrix, *others = site.matrices
    if others or matrix.depth == matrix.width or any(step.op in _CUTS for step in probe.steps):
        return False
    sizes = sorted([matrix.depth, matrix.width])
    return any(
        each.stored and has_strips(each.stored.tensor) and sorted(each.stored.shape) == sizes
        for each in probe.constants
    )


def _narrow_constant(constant: Constant, width: int, columns: range) -> Constant:
    stored = constant.stored
    if stored and has_strips(stored.tensor) and width in stored.shape:
        strip = strip_of(stored.tensor, stored.shape.index(width), columns)
        return dataclasses.replace(constant, read=lambda: stored.convert(strip.numpy()))
    array = constant.read()
    if array.shape[-1:] == (width,):
        array = array[..., columns.start : columns.stop]
    return dataclasses.replace(constant, read=lambda: array)


def _narrow_node(
    replacement: Replacement,
    site: Linear | Embedding,
    weights: dict[str, ir.TensorProtocol],
    columns: range,
) -> Replacement:
    matrix = dataclasses.replace(site.matrices[0], columns=columns)
    if isinstance(site, Embedding):
        site = dataclasses.replace(site, matrix=matrix)
    else:
        if site.projections[0].bias is not None:
            bias = replacement.form.weights["bias_0"].numpy()
            weights["bias_0"] = ir.tensor(bias[columns.start : columns.stop])
        projection = dataclasses.replace(site.projections[0], matrix=matrix)
        site = dataclasses.replace(site, projections=(projection,))
    attributes = {**replacement.attributes, **as_stated(matrix_attributes(matrix, 0))}
    form = dataclasses.replace(replacement.form, weights={**replacement.form.weights, **weights})
    return dataclasses.replace(replacement, site=site, form=form, attributes=attributes)
