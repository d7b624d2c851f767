"""Running the steps of a probe in float64."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from glufuse.check.estimates import Estimate, wide
from glufuse.fusion.family import ReferenceRule
from glufuse.fusion.probe import Step
from glufuse.graph.shapes.known import Array

# Our kernels give a scale to each 32 values, or to fewer if any of a node's blocks is smaller.
_QUANTIZED_GROUP = 32

Attributes = Mapping[str, Any]


def evaluate(
    rules: Mapping[str, ReferenceRule],
    steps: Sequence[Step],
    inputs: Sequence[Array],
    results: Sequence[int],
    *,
    quantize: bool = False,
) -> Estimate:
    """The values at these indices, side by side. `quantize` rounds rows where a level allows."""
    values: list[Any] = list(inputs)
    described = [dict((*s.attributes, *s.rounding), outputs=s.outputs) for s in steps]
    group = min([_QUANTIZED_GROUP, *filter(None, (a.get("block_size") for a in described))])
    with np.errstate(all="ignore"):
        for step, attributes in zip(steps, described, strict=True):
            attributes["row_group"] = group
            if not quantize:
                attributes.pop("accuracy_level", None)
            operands = [None if index is None else values[index] for index in step.inputs]
            result = rules[step.op](attributes, *operands)
            values += result if isinstance(result, tuple) else [result]
    found = [wide(values[index]) for index in results]
    return Estimate(side_by_side([x.value for x in found]), side_by_side([x.noise for x in found]))


def side_by_side(arrays: Sequence[Array]) -> Array:
    """Row by row if they have the same rows, and otherwise flat."""
    if len(arrays) == 1:
        return arrays[0]
    has_rows = len({array.shape[:-1] for array in arrays}) == 1
    return np.concatenate(arrays, axis=-1 if has_rows else None)
