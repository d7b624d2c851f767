"""Seeded inputs for a probe. Their size does not grow with any size that a model only declares."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from glufuse.fusion.probe import Probe
from glufuse.fusion.site import Shape, Site
from glufuse.graph.shapes.known import Array


def draw(site: Site, probe: Probe, shape: Shape) -> Iterator[list[Array]]:
    """Arrays for the probe's operands: integers, or float32 that the site's type holds exactly."""
    for drawn in site.draw(np.random.default_rng(0), shape):
        yield [in_type(in_type(drawn[v], site.dtype), ir.DataType.FLOAT) for v in probe.operands]


def in_type(array: Array, dtype: ir.DataType) -> Array:
    """Integers and booleans stay as they are."""
    return array if array.dtype.kind in "ib" else array.astype(dtype.numpy())
