"""A site's original nodes, cut out of the model as a list of steps in float32.

Constants and weights are inputs of the steps, so sites that differ only in those share them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from glufuse.graph.shapes.known import Array


@dataclass(frozen=True)
class Step:
    op: str
    # Indices among the operands, the constants, and then the outputs of the steps.
    inputs: tuple[int | None, ...]
    outputs: int
    attributes: tuple[tuple[str, Any], ...]
    rounding: tuple[tuple[str, int], ...] = ()  # that the fused node adds, as further attributes


@dataclass(frozen=True)
class Stored:
    tensor: ir.TensorProtocol
    convert: Callable[[Array], Array] = np.asarray  # from any block of it to that of a constant

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape.numpy())


@dataclass(frozen=True)
class Constant:
    source: ir.Value
    identity: object  # equal for equal contents
    read: Callable[[], Array]
    stored: Stored | None = None

    def then(self, value: ir.Value, step: Callable[[Array], Array]) -> Constant:
        """After a step that applies to any block as it does to the whole."""
        stored = self.stored
        moved = stored and Stored(stored.tensor, lambda block: step(stored.convert(block)))
        return Constant(self.source, value, lambda: step(self.read()), moved)


@dataclass(frozen=True)
class Probe:
    operands: tuple[ir.Value, ...]  # the site's, each once, but for a value derived from the gate
    constants: tuple[Constant, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # the indices of the site's outputs
    derived: int | None  # and of that value
