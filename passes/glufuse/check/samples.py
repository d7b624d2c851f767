"""Draws seeded inputs for a probe. They stay small however large a size the model declares."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from glufuse.fusion.probe import Probe
from glufuse.fusion.site import Shape, Site
from glufuse.graph.shapes.known import Array


def draw(site: Site, probe: Probe, shape: Shape) -> Iterator[list[Array]]:
    """Yields sets of arrays for the probe's operands.

    Floats are float32, with values that the site's type can represent exactly.
    """
    for drawn in site.draw(np.random.default_rng(0), shape):
        yield [in_type(in_type(drawn[v], site.dtype), ir.DataType.FLOAT) for v in probe.operands]


def in_type(array: Array, dtype: ir.DataType) -> Array:
    """Converts a float array to `dtype`. Integers and booleans are returned unchanged."""
    return array if array.dtype.kind in "ib" else array.astype(dtype.numpy())
