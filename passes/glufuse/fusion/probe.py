"""A probe: a site's original nodes, cut out of the model as a list of steps in float32.

The check runs it. Constants and weights are inputs of the steps, so sites that differ only in those
have equal steps.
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
    # Each is an index into the probe's operands, then its constants, then the steps' outputs.
    inputs: tuple[int | None, ...]
    outputs: int  # how many it has
    attributes: tuple[tuple[str, Any], ...]
    # Extra attributes for the float64 rule, which say how the fused node rounds.
    rounding: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Stored:
    """The stored tensor behind a constant, from which a part of the constant can be read alone."""

    tensor: ir.TensorProtocol
    # Converts any block of the tensor to the corresponding block of the constant.
    convert: Callable[[Array], Array] = np.asarray

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape.numpy())


@dataclass(frozen=True)
class Constant:
    source: ir.Value
    identity: object  # a key that is equal only for constants with equal contents
    read: Callable[[], Array]
    stored: Stored | None = None

    def then(self, value: ir.Value, step: Callable[[Array], Array]) -> Constant:
        """Returns the constant `value`, which is this one with `step` applied.

        The step must apply to any block as it does to the whole.
        """
        stored = self.stored
        moved = stored and Stored(stored.tensor, lambda block: step(stored.convert(block)))
        return Constant(self.source, value, lambda: step(self.read()), moved)


@dataclass(frozen=True)
class Probe:
    # The site's operands, each once, without the one that `Site.derived_operand` names.
    operands: tuple[ir.Value, ...]
    constants: tuple[Constant, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # the indices of the site's outputs
    derived: int | None  # the index of the derived operand, if there is one
