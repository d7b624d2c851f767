"""Reads the nodes that keep some of a tensor's rows, each whole: Gather, GatherND and Slice."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, optional
from glufuse.graph.shapes.known import Dims

SELECTING_OPS = ("Gather", "GatherND", "Slice")

# To estimate what a selection drops, a dynamic axis is taken to have this size.
_USUAL_SIZE = 64
# Exporters write an end of at least this for a Slice that takes the rest of an axis.
_OPEN_END = 2**31 - 1


@dataclass(frozen=True)
class Selection:
    node: ir.Node
    source: ir.Value
    # The likely numbers of rows that it reads and keeps, along the axes that it selects from. They
    # come from hints, so they only decide whether moving it pays.
    rows: float
    kept: float
    # Whether it keeps just the first or the last position of one axis. That position is right also
    # in a tensor that is broadcast along the axis.
    keeps_an_end: bool = False
    # Where the axes that it drops would stand, if they were kept with a size of 1.
    dropped_axes: Sequence[int] = ()


def read_selection(facts: Facts, node: ir.Node) -> Selection | None:
    """Describes a selection of rows whose result has no more axes than its input, or gives None."""
    source, indices = optional(node, 0), optional(node, 1)
    if op_name(node) not in SELECTING_OPS or not source or not indices or len(node.outputs) != 1:
        return None
    before, after, hint = facts.shape(source), facts.shape(node.outputs[0]), facts.hint(source)
    if not before or not after or not hint or len(after) > len(before):
        return None
    if node.op_type == "Slice":
        return _read_slice(facts, node, source, hint.dims)
    if (given := facts.hint(indices)) is None:
        return None
    dropped = len(before) - len(after)
    if node.op_type == "GatherND":
        first, depth = (
            node.attributes.get_int("batch_dims", 0),
            (facts.shape(indices) or [None])[-1],
        )
        if depth is None or first + depth >= len(before):
            return None
        axes, counts = hint.dims[first : first + depth], given.dims[first:-1]
        # PyTorch writes x[arange(batch), positions] with one index for each sequence.
        if depth > 1 and counts and counts[0] is not None and counts[0] == axes[0]:
            axes, counts = axes[1:], counts[1:]
        axis, positions = len(after) - 1, None
    else:
        axis, positions = node.attributes.get_int("axis", 0) % len(before), facts.integers(indices)
        if axis == len(before) - 1:
            return None
        axes, counts = hint.dims[axis : axis + 1], given.dims
    if (kept := _kept_by_indices(axes, counts, positions)) is None:
        return None
    rows, keeps_an_end = math.prod(map(_likely, axes)), positions in ([0], [-1])
    return Selection(node, source, rows, kept, keeps_an_end, range(axis, axis + dropped))


def _kept_by_indices(axes: Dims, counts: Dims, positions: list[int] | None) -> int | None:
    """Returns the number of indices, or None if they may repeat rows and so make an axis longer."""
    numbers = [count for count in counts if isinstance(count, int)]
    if len(numbers) < len(counts):
        return None
    kept = math.prod(numbers)
    is_static = all(isinstance(size, int) for size in axes)
    are_distinct = (
        positions and len(set(positions)) == kept and not min(positions) < 0 <= max(positions)
    )
    return kept if kept == 1 or is_static or are_distinct else None


def _read_slice(facts: Facts, node: ir.Node, source: ir.Value, dims: Dims) -> Selection | None:
    given = [optional(node, index) for index in range(1, 5)]
    starts, ends, axes, steps = (facts.integers(value) if value else None for value in given)
    if given[2] is None and starts is not None:
        axes = list(range(len(starts)))
    if axes is None or any(x is not None and len(x) != len(axes) for x in (starts, ends, steps)):
        return None
    if given[3] is None:
        steps = [1] * len(axes)
    rows, kept, cuts = 1.0, 1.0, list[Sequence[int] | None]()
    for index, axis in enumerate(axes):
        bounds = (starts[index], ends[index], steps[index]) if starts and ends and steps else None
        if bounds:
            bounds = (bounds[0], min(bounds[1], _OPEN_END), bounds[2])
        if bounds == (0, _OPEN_END, 1):
            continue
        if axis % len(dims) == len(dims) - 1 or (bounds and bounds[2] == 0):
            return None
        size = _likely(dims[axis % len(dims)])
        rows *= size
        # Bounds that arrive at run time are taken to keep half.
        kept *= len(range(size)[slice(*bounds)]) if bounds else size / 2
        cuts.append(bounds)
    return Selection(node, source, rows, kept, cuts in ([(0, 1, 1)], [(-1, _OPEN_END, 1)]))


def _likely(size: int | str | None) -> int:
    return size if isinstance(size, int) else _USUAL_SIZE
