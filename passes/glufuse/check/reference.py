"""Evaluates the steps of a probe in float64."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from glufuse.check.estimates import Estimate, wide
from glufuse.fusion.family import ReferenceRule
from glufuse.fusion.probe import Step
from glufuse.graph.shapes.known import Array

# The kernels quantize activations in groups of 32 values, or in groups of a node's smallest block
# size if that is less.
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
    """Runs the steps, and returns the values at the indices `results`, joined into one array.

    With `quantize`, activations are quantized wherever a step's accuracy_level allows it.
    """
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
    """Concatenates arrays along the last axis if their other axes agree, or else flattened."""
    if len(arrays) == 1:
        return arrays[0]
    has_rows = len({array.shape[:-1] for array in arrays}) == 1
    return np.concatenate(arrays, axis=-1 if has_rows else None)
