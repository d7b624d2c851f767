"""What generic code may ask about a node: one of ours, or a stock op that a family could take."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from glufuse.graph.facts import Facts, optional
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.shapes.known import ShapeRule
from glufuse.session_options import Effect

# How far rounding to integers may move an output, as a share of its largest value. A value that
# rounds to the next 8-bit step in one layer moves every layer after it.
INT8_TOLERANCE, INT16_TOLERANCE = 0.15, 1e-2
# The rows of a globally pooled image, for each pixel of an input of the usual size.
POOLED_ROWS = 1 / 224**2


@dataclass(frozen=True)
class Use:
    """A node, with what is known of the work that reaches it."""

    facts: Facts
    node: ir.Node
    stored: Container[ir.Value]  # the values that are computed from stored tensors alone
    input_rows: Sequence[float]  # of each input, for one token or pixel of the model's input

    def is_weight(self, index: int) -> bool:
        return optional(self.node, index) in self.stored

    def size(self, index: int) -> int:
        """The number of elements of an input, or 0 if it is absent or of unknown shape."""
        value = optional(self.node, index)
        sizes = self.facts.shape(value) if value else None
        return 0 if sizes is None else math.prod(size or 0 for size in sizes)

    def attribute(self, name: str, default: int = 0) -> int:
        return self.node.attributes.get_int(name, default)

    @property
    def stride_area(self) -> int:
        strides = self.node.attributes.get("strides")
        if strides is None or strides.type != ir.AttributeType.INTS:
            return 1
        return max(math.prod(strides.as_ints()), 1)


def stated_type(node: ir.Node) -> ir.DataType | None:
    """The type of a fused node's result."""
    return ir.DataType(node.attributes.get_int("T", 0)) or None


def strided_rows(use: Use) -> float:
    return max(use.input_rows, default=1.0) / use.stride_area


def pooled_rows(use: Use) -> float:
    return min(max(use.input_rows, default=1.0), POOLED_ROWS)


def unbounded_work(use: Use) -> float:
    """For an op whose work is not counted, and may be most of a model's."""
    return math.inf


@dataclass(frozen=True)
class OpInfo:
    """One of our ops. Work is for one row of its result."""

    kind: str
    infer: ShapeRule
    multiply_adds: Callable[[Use], float] = lambda use: 0
    # Its work without weights, as the multiply-adds that take as long.
    other_work: Callable[[Use], float] = lambda use: 0
    rows: Callable[[Use], float] = strided_rows
    # How far it may move results beyond the original node's own arithmetic.
    tolerance: Callable[[ir.Node], float] = lambda node: 0
    # Whether it fails to follow a session option that has this effect.
    ignores: Callable[[ir.Node, Effect], bool] = lambda node, effect: False
    # For making inputs: the entries of a table that it indexes, the head_dim of its cache, and
    # which of its inputs are caches that may share a buffer with their outputs.
    table_size: Callable[[ir.Node], int | None] = lambda node: None
    head_dim: Callable[[ir.Node], int | None] = lambda node: None
    cache_inputs: tuple[int, ...] = ()


@dataclass(frozen=True)
class StockOp:
    """An op of ONNX or ONNX Runtime that the report has to list if it is not fused."""

    kind: str
    # For one row of its result. None if this node need not be listed, as when it has no weights.
    multiply_adds: Callable[[Use], float | None]
    # Why it is left alone, if no matcher has said so.
    explain: Callable[[Use], Refused] = lambda use: Refused(
        Code.NO_KERNEL, f"no kernel takes a {use.node.op_type}"
    )
    rows: Callable[[Use], float] = strided_rows


def weights_at(*indices: int) -> Callable[[Use], float | None]:
    """Counts an op that multiplies each row by all the weights among these inputs."""

    def count(use: Use) -> float | None:
        sizes = [use.size(index) for index in indices if use.is_weight(index)]
        return sum(sizes) if sizes else None

    return count
