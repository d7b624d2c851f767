"""Finds a gate and a value that are the halves of one tensor, side by side or interleaved."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from glufuse.families.activation.site import Halves
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, operands, optional
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.shapes.constants import stored_tensor
from glufuse.weights.affine import projected_width


@dataclass(frozen=True)
class Part:
    """The indices that a value takes from one axis of `whole`, whose size is proved."""

    whole: ir.Value
    axis: int  # counted from the end
    size: int
    indices: range


def find_halves(facts: Facts, gate: ir.Value, value: ir.Value) -> tuple[ir.Value, Halves] | None:
    """Returns the tensor that gate and value are the halves of, and how it is split, or None."""
    a, b = part_of(facts, gate), part_of(facts, value)
    if a is None or b is None or (a.whole, a.axis) != (b.whole, b.axis) or a.size % 2 or not a.size:
        return None
    size, half = a.size, a.size // 2
    for pair in ((slice(0, half, 1), slice(half, size, 1)), (slice(0, size, 2), slice(1, size, 2))):
        for first, second in (pair, pair[::-1]):
            if (a.indices, b.indices) == (range(size)[first], range(size)[second]):
                return a.whole, Halves(a.axis, size, first, second)
    return None


def halves_of_last_axis(facts: Facts, whole: ir.Value) -> Halves:
    part = _of_axis(facts, whole, -1, range)
    if part is None or part.size % 2 or not part.size:
        raise Refused(Code.SHAPE, "the axis that it halves is not known to have one even size")
    return Halves(-1, part.size, slice(0, part.size // 2, 1), slice(part.size // 2, part.size, 1))


def part_of(facts: Facts, value: ir.Value) -> Part | None:
    """Returns the part of another tensor that a Split, Slice or Gather gives, or None."""
    value = facts.through_casts(value)
    node = value.producer()
    rule = _RULES.get(op_name(node))
    return rule(facts, node, value) if node and rule else None


def _of_axis(
    facts: Facts, whole: ir.Value, axis: int, choose: Callable[[int], range | None]
) -> Part | None:
    whole = facts.through_casts(whole)
    dims = facts.shape(whole)
    if dims is None:
        size = projected_width(facts, whole) if axis == -1 else None
    elif -len(dims) <= axis < len(dims):
        axis = axis % len(dims) - len(dims)
        size = dims[axis]
    else:
        return None
    indices = None if size is None else choose(size)
    return None if size is None or indices is None else Part(whole, axis, size, indices)


def _piece(sizes: list[int], index: int, total: int) -> range | None:
    if sum(sizes) != total or not -len(sizes) <= index < len(sizes):
        return None
    start = [0, *itertools.accumulate(sizes)][index % len(sizes)]
    return range(start, start + sizes[index])


def _split(facts: Facts, node: ir.Node, value: ir.Value) -> Part | None:
    given = optional(node, 1)
    sizes = facts.integers(given) if given else list(node.attributes.get_ints("split", ()))
    count = len(node.outputs)
    if sizes is None or len(sizes) not in (0, count):
        return None
    axis, index = node.attributes.get_int("axis", 0), node.outputs.index(value)
    return _of_axis(
        facts, operands(node, 1)[0], axis, lambda n: _piece(sizes or [n // count] * count, index, n)
    )


def _sequence_at(facts: Facts, node: ir.Node, value: ir.Value) -> Part | None:
    sequence, position = operands(node, 2)
    split = sequence.producer()
    given = optional(split, 1) if split and op_name(split) == "SplitToSequence" else None
    sizes, index = facts.constant(given) if given else None, facts.integers(position)
    if split is None or sizes is None or index is None or len(index) != 1:
        return None
    pieces = [int(sizes)] * 2 if sizes.ndim == 0 else sizes.ravel().tolist()
    axis = split.attributes.get_int("axis", 0)
    return _of_axis(facts, operands(split, 1)[0], axis, lambda n: _piece(pieces, index[0], n))


def _slice(facts: Facts, node: ir.Node, value: ir.Value) -> Part | None:
    whole, *bounds = operands(node, 3)
    starts, ends = (facts.integers(bound) for bound in bounds)
    if starts is None or ends is None:
        return None
    given_axes, given_steps = optional(node, 3), optional(node, 4)
    axes = facts.integers(given_axes) if given_axes else list(range(len(starts)))
    steps = facts.integers(given_steps) if given_steps else [1] * len(starts)
    if axes is None or steps is None or not len(starts) == len(ends) == len(axes) == len(steps):
        return None
    dims = facts.shape(whole) or ()

    def keeps_all(axis: int, cut: slice) -> bool:
        size = dims[axis] if -len(dims) <= axis < len(dims) else None
        return (cut.start, cut.step) == (0, 1) and cut.stop >= (2**63 - 1 if size is None else size)

    cuts = [(axis, slice(*cut)) for axis, *cut in zip(axes, starts, ends, steps, strict=True)]
    cuts = [(axis, cut) for axis, cut in cuts if not keeps_all(axis, cut)]
    if len(cuts) != 1 or cuts[0][1].step < 1:
        return None
    axis, cut = cuts[0]
    return _of_axis(facts, whole, axis, lambda size: range(size)[cut])


def _gather(facts: Facts, node: ir.Node, value: ir.Value) -> Part | None:
    whole, given = operands(node, 2)
    tensor = stored_tensor(given)
    if tensor is None or len(tensor.shape) != 1 or not tensor.dtype.is_integer():
        return None

    def choose(size: int) -> range | None:
        indices, half = tensor.numpy().tolist(), size // 2
        if len(indices) != half:
            return None
        for candidate in (range(half), range(half, size), range(0, size, 2), range(1, size, 2)):
            if indices == list(candidate):
                return candidate
        return None

    return _of_axis(facts, whole, node.attributes.get_int("axis", 0), choose)


_RULES: dict[str, Callable[[Facts, ir.Node, ir.Value], Part | None]] = {
    "Split": _split,
    "SequenceAt": _sequence_at,
    "Slice": _slice,
    "Gather": _gather,
}
