"""The request for a node's tile and workspace, and the plan and bounds that answer it.

A plan never relies on the tensor being as large as its shape says, so it holds for every size.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from glufuse.errors import GlufuseError
from glufuse.workspace.targets import CPU, Target

# The kernel library rejects a larger tile or workspace.
MAX_TILE = 1 << 24
MAX_WORKSPACE = 1 << 30

ELEMENT_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "int16": 2}


class Bounds(NamedTuple):
    """The op cannot run in fewer than `min` bytes of workspace, and gains nothing above `max`."""

    min: int
    max: int


class LiveBuffers(NamedTuple):
    """Scratch is `live_nodes` buffers of the input's size, plus `extra` bytes."""

    live_nodes: int
    extra: int


@dataclass(frozen=True)
class Plan:
    tile: int
    unit: str  # what `tile` counts, such as "rows"
    extent: int | None  # how many of those units the shape has
    workspace_bytes: int
    workspace_min: int
    workspace_max: int | None
    attributes: Mapping[str, int] = field(default_factory=dict)  # further attributes for the node
    note: str | None = None

    @property
    def full_tiles(self) -> int | None:
        return None if self.extent is None else self.extent // self.tile

    @property
    def tail(self) -> int | None:
        return None if self.extent is None else self.extent % self.tile


@dataclass(frozen=True)
class PlanRequest:
    kind: str
    shape: Sequence[int | None]  # in the family's own axes; None is a dynamic size
    dtype: str
    target: Target = CPU
    budget: int | None = None
    flags: Mapping[str, bool] = field(default_factory=dict)  # keys are the family's `plan_flags`

    @property
    def element_size(self) -> int:
        return ELEMENT_SIZES[self.dtype]

    @property
    def sizes(self) -> list[int]:
        """The static sizes of the shape. A request for bounds has no dynamic ones."""
        return [size for size in self.shape if size is not None]

    def require_budget(self, minimum: int) -> None:
        if self.budget is not None and self.budget < minimum:
            raise GlufuseError(
                f"a workspace budget of {self.budget} bytes is below the minimum of {minimum} "
                f"for {self.kind} in {self.dtype}"
            )

    def room(self, cpu_default: int) -> int:
        """Returns the bytes that a plan may use, within the budget.

        On an Ascend chip, half of the local memory is reserved for double buffering.
        """
        room = cpu_default if self.target is CPU else self.target.usable_bytes // 2
        return room if self.budget is None else min(room, self.budget)


def product(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else math.prod(size for size in sizes if size is not None)
