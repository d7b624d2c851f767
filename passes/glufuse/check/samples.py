"""Seeded inputs for a probe. Their size does not grow with any size that a model only declares."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from glufuse.check.probes import Constant, Probe
from glufuse.families.elementwise import Elementwise
from glufuse.families.site import Shape, Site
from glufuse.rewrite.nodes import Replacement
from glufuse.shapes.known import Array

_MOST_PACKED_AXIS = 4096
# On a shortened axis, an index keeps its distance from the start, middle or end, up to this.
_REACH = 256


def shorten(replacement: Replacement, probe: Probe) -> tuple[Replacement, Probe]:
    """Move the halves of a long axis onto a short one, in the original and in the fused node.

    A Gather stays as it is: it is no longer than the indices that the file holds.
    """
    site = replacement.site
    if (
        not isinstance(site, Elementwise)
        or not site.halves
        or site.halves.size <= _MOST_PACKED_AXIS
    ):
        return replacement, probe
    if any(step.op == "Gather" for step in probe.steps):
        return replacement, probe
    size = site.halves.size
    short = _MOST_PACKED_AXIS // 2 + size % 4

    def move(index: int) -> int:
        distance, sign = abs(index), -1 if index < 0 else 1
        for old, new in ((0, 0), (size // 2, short // 2), (size, short)):
            if abs(distance - old) <= _REACH:
                return sign * (new + distance - old)
        return index if distance > size else sign * short // 4

    def move_all(array: Array) -> Array:
        if array.dtype.kind != "i":
            return array
        return np.array(list(map(move, array.ravel().tolist())), array.dtype).reshape(array.shape)

    def moved(constant: Constant) -> Constant:
        return Constant(
            constant.source, (constant.identity, size), lambda: move_all(constant.read())
        )

    steps = []
    for step in probe.steps:
        pairs = [(k, tuple(map(move, v)) if k == "split" else v) for k, v in step.attributes]
        steps.append(dataclasses.replace(step, attributes=tuple(pairs)))
    probe = dataclasses.replace(
        probe, constants=tuple(map(moved, probe.constants)), steps=tuple(steps)
    )
    attributes = dict(replacement.attributes)
    for name in ("gate_slice", "value_slice"):
        attributes[name] = ir.tensor(move_all(np.asarray(replacement.form.attributes[name])))
    site = dataclasses.replace(site, halves=dataclasses.replace(site.halves, size=short))
    return dataclasses.replace(replacement, site=site, attributes=attributes), probe


def draw(site: Site, probe: Probe, shape: Shape) -> Iterator[list[Array]]:
    """Arrays for the probe's operands: integers, or float32 that the site's type holds exactly."""
    for drawn in site.draw(np.random.default_rng(0), shape):
        yield [in_type(in_type(drawn[v], site.dtype), ir.DataType.FLOAT) for v in probe.operands]


def in_type(array: Array, dtype: ir.DataType) -> Array:
    """Integers and booleans stay as they are."""
    return array if array.dtype.kind in "ib" else array.astype(dtype.numpy())


def with_infinities(arrays: list[Array]) -> list[Array]:
    gate = arrays[0].copy()
    gate.flat[0::6], gate.flat[3::6] = np.inf, -np.inf
    return [gate, *arrays[1:]]
