"""Splits a layer into groups of experts, for the check to run one by one.

Each group is a small layer of its own, on its share of the node's packed tensors and the same
experts of the original. So memory never holds the whole layer.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from glufuse.files.strips import Stacked, slicer
from glufuse.fusion.probe import Constant, Probe
from glufuse.fusion.site import NodeSpec
from glufuse.graph.shapes.known import Array

# A group has about this many weights, and at least two experts to choose from.
_STRIP_WEIGHTS = 1 << 25


class Strip(NamedTuple):
    experts: int
    k: int
    spec: NodeSpec
    probe: Probe


def in_strips(spec: NodeSpec, probe: Probe) -> list[Strip]:
    """Returns the groups, or an empty list if the layer is small or they would not cover it."""
    stated, original = spec.attributes, dict(probe.steps[-1].attributes)
    experts, k, K, N = (stated[name] for name in ("experts", "k", "K_0", "N_0"))
    assert (
        isinstance(experts, int)
        and isinstance(k, int)
        and isinstance(K, int)
        and isinstance(N, int)
    )
    size = max(2, _STRIP_WEIGHTS // (3 * K * N))
    if size >= experts or len(probe.steps) > 1 or original.get("k", 1) != k:
        return []
    if any(tensor.shape[:1] not in ((), (experts,)) for tensor in spec.weights.values()):
        return []
    readers, strips = list(map(_reader, probe.constants)), []
    for first in range(0, experts, size):
        chosen = range(first, min(first + size, experts))
        own_k = min(k, max(len(chosen) // 2, 1))
        weights = {role: _share(tensor, chosen) for role, tensor in spec.weights.items()}
        attributes = {**stated, "experts": len(chosen), "k": own_k}
        step = dataclasses.replace(
            probe.steps[0], attributes=tuple({**original, "k": own_k}.items())
        )
        constants = tuple(
            dataclasses.replace(constant, read=functools.partial(read, chosen))
            for constant, read in zip(probe.constants, readers, strict=True)
        )
        narrow = dataclasses.replace(spec, attributes=attributes, weights=weights)
        strips.append(
            Strip(
                len(chosen),
                own_k,
                narrow,
                dataclasses.replace(probe, steps=(step,), constants=constants),
            )
        )
    return strips


def _share(tensor: ir.TensorProtocol, chosen: range) -> ir.TensorProtocol:
    if isinstance(tensor, Stacked):
        return Stacked(tensor.parts[chosen.start : chosen.stop])
    return slicer(tensor)(chosen) if len(tensor.shape) else tensor


def _reader(constant: Constant) -> Callable[[range], Array]:
    """Returns a function that reads some experts of one of the original's tensors."""
    stored = constant.stored
    if stored is None:
        return lambda chosen: constant.read()[chosen.start : chosen.stop]
    part = slicer(stored.tensor)
    return lambda chosen: stored.convert(part(chosen).numpy())
