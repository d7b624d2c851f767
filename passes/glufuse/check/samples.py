"""Seeded inputs for a probe. Their size does not grow with any size that a model only declares."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from glufuse.check.probes import Constant, Probe
from glufuse.match.facts import Facts
from glufuse.match.sites import Site
from glufuse.rewrite.nodes import Replacement
from glufuse.shapes.known import Array

# Several vectors and a tail at every width.
_LONG_AXIS = 531
_SHORT_AXIS = 3
_SHORT_AXES = 3
_LEAST_ELEMENTS = 256
_MOST_DRAWS = 8
# Whatever the size of the weights, some of these rows reach the bend of the activation.
_ROW_SCALES = 2.0 ** np.array([0, *range(-12, 14)])
# Enough large elements to overflow an int32 sum.
_OVERFLOWING_LENGTH = 70_001
_MOST_PACKED_AXIS = 4096
# On a shortened axis, an index keeps its distance from the start, middle or end, up to this.
_REACH = 256


def shape_for(facts: Facts, site: Site) -> tuple[int, ...]:
    """A small shape of the site's rank, with the real size on each axis that the site relies on."""
    sizes = facts.shape(site.inputs[0])
    axis = int(site.attributes.get("axis", -1))
    rank = site.assumed_rank if sizes is None else len(sizes)
    if site.block:
        return (*[1] * (rank - 2), len(_ROW_SCALES), site.block.gate.depth)[-rank:]
    shape = [_SHORT_AXIS if n >= rank - _SHORT_AXES else 1 for n in range(rank)]
    for n, size in enumerate(sizes or ()):
        shape[n] = min(size or _SHORT_AXIS, shape[n])
    if site.kind == "ReduceXorSum":
        return (*shape[:-1], _OVERFLOWING_LENGTH) if rank else ()
    if site.halves:
        shape[axis] = site.halves.size
    elif rank:
        shape[axis] = _LONG_AXIS
    return tuple(shape) or (_LONG_AXIS,)


def shorten(replacement: Replacement, probe: Probe) -> tuple[Replacement, Probe]:
    """Move the halves of a long axis onto a short one, in the original and in the fused node.

    A Gather stays as it is: it is no longer than the indices that the file holds.
    """
    site = replacement.site
    if not site.halves or site.halves.size <= _MOST_PACKED_AXIS:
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
        attributes[name] = ir.tensor(move_all(np.asarray(site.attributes[name])))
    site = dataclasses.replace(site, halves=dataclasses.replace(site.halves, size=short))
    return dataclasses.replace(replacement, site=site, attributes=attributes), probe


def draw(site: Site, probe: Probe, shape: tuple[int, ...]) -> Iterator[list[Array]]:
    """Arrays for the probe's operands: float32 that the site's type holds exactly, or int16."""
    random = np.random.default_rng(0)
    if site.kind == "ReduceXorSum":
        a, b = (random.integers(-(2**15), 2**15, shape, np.int16) for _ in range(2))
        for pair in ([a, b], [a >> 12, b >> 12], [a & 0x7FFF | 0x7F00, b & 0xFF]):
            yield [np.asarray(array, np.int16) for array in pair[: len(probe.operands)]]
        return
    count = 1 if site.block else min(-(-_LEAST_ELEMENTS // math.prod(shape)), _MOST_DRAWS)
    for _ in range(count):
        arrays = []
        for operand in probe.operands:
            size = shape[-1:] if operand is site.gate_bias else shape
            if site.block:
                spread = _ROW_SCALES[:, None] if len(shape) > 1 else np.ones(1)
            else:  # wide enough to reach an activation's tails and limits
                spread = 2 ** random.uniform(-2, 4, size)
            array = spread * random.standard_normal(size)
            arrays.append(array.astype(site.dtype.numpy()).astype(np.float32))
        yield arrays


def with_infinities(arrays: list[Array]) -> list[Array]:
    gate = arrays[0].copy()
    gate.flat[0::6], gate.flat[3::6] = np.inf, -np.inf
    return [gate, *arrays[1:]]
