"""What generic code may ask about a fused op, or about a stock op that a family could fuse.

A stock op is one of ONNX or of ONNX Runtime. Work is counted for each row of a node's result, and a
row is the values of one token or one pixel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from glufuse.graph.editing import op_name, subgraphs
from glufuse.graph.facts import Facts, optional
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.shapes.known import ShapeRule
from glufuse.session_options import Effect

# How far rounding to integers may move an output, as a share of its largest value. A value that
# rounds to the next 8-bit step in one layer moves every layer after it.
INT8_TOLERANCE, INT16_TOLERANCE = 0.15, 1e-2
# Starting a node takes as long as this many multiply-adds, however many rows it has.
NODE_COST = 25_000
# A global pool leaves one row for a whole image, which is taken to have 224x224 pixels.
USUAL_SIDE = 224
POOLED_ROWS = 1 / USUAL_SIDE**2
TAKES_KEPT = "takes_kept"

# These pass on the values of their first input, or some of them.
_SELECTIONS = {"Cast", "CastLike", "DequantizeLinear", "Expand", "Flatten", "Gather", "Identity"}
_SELECTIONS |= {
    "GatherND",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
}
_MAX_STEPS = 8


@dataclass(frozen=True)
class Use:
    """One node of a model, with what is needed to count its work."""

    facts: Facts
    node: ir.Node
    stored: Container[ir.Value]  # the values that are computed from stored tensors alone
    # How many rows each input has, for one token or one pixel of the model's input.
    input_rows: Sequence[float]

    def is_weight(self, index: int) -> bool:
        """Whether an input is a weight, or a part of one that is chosen at run time.

        A first input that is chosen from a weight is taken for an embedding, so it is no weight.
        """
        value = optional(self.node, index)
        return value in self.stored or (index > 0 and self._comes_from_weight(value))

    def _comes_from_weight(self, value: ir.Value | None, steps: int = _MAX_STEPS) -> bool:
        node = value.producer() if value else None
        if value is None or node is None or not steps:
            return False
        sources = [optional(node, 0)] if op_name(node) in _SELECTIONS else []
        if op_name(node) == "If":
            position = node.outputs.index(value)
            sources = [x for body in subgraphs(node) for x in body.outputs[position:][:1]]
        for source in filter(None, sources):
            if source in self.stored or source.is_initializer():
                return True
            if self._comes_from_weight(source, steps - 1):
                return True
        return False

    def size(self, index: int) -> int:
        """Returns the number of elements of an input, or 0 if it is absent or of unknown rank.

        A dynamic axis counts as 1. In a weight it is the batch, or the rows that chose it.
        """
        value = optional(self.node, index)
        sizes = self.facts.shape(value) if value else None
        return 0 if sizes is None else math.prod(1 if size is None else size for size in sizes)

    def attribute(self, name: str, default: int = 0) -> int:
        """Returns an integer attribute. One of another type counts as absent."""
        found = self.node.attributes.get(name)
        return found.as_int() if found and found.type == ir.AttributeType.INT else default

    @property
    def stride_area(self) -> int:
        strides = self.node.attributes.get("strides")
        if strides is None or strides.type != ir.AttributeType.INTS:
            return 1
        return max(math.prod(strides.as_ints()), 1)


def stated_type(node: ir.Node) -> ir.DataType | None:
    """Returns the element type of a fused node's result, which its attribute `T` states."""
    return ir.DataType(node.attributes.get_int("T", 0)) or None


def strided_rows(use: Use) -> float:
    """Counts a result's rows as those of the largest input, divided by the node's strides."""
    return max(use.input_rows, default=1.0) / use.stride_area


def pooled_rows(use: Use) -> float:
    """Counts the rows of a global pool's result."""
    return min(max(use.input_rows, default=1.0), POOLED_ROWS)


def unbounded_work(use: Use) -> float:
    """Serves as `other_work` for an op whose work is not counted, but may dominate a model's."""
    return math.inf


class MaskInput(NamedTuple):
    """An input that masks attention's scores, and broadcasts to [batch, head, query, key]."""

    input: int  # its index
    factor: float = 1.0  # what a float mask is multiplied by, before it is added
    fill: float | None = None  # the score that a boolean mask gives where it is false


class AttentionLayout(NamedTuple):
    """Gives the axes of the batch and of the tokens in attention's tensors, and its masks."""

    inputs: Sequence[tuple[int, int]]  # for the first three: the queries, keys and values
    result: tuple[int, int]
    masks: Sequence[MaskInput]


@dataclass(frozen=True)
class OpInfo:
    """Describes one fused op to shape inference, the report, sessions, `verify` and `bench`."""

    kind: str  # the entry of `Family.kinds` that it belongs to
    infer: ShapeRule  # gives the types and shapes of its outputs
    # Its multiply-adds with weights, for one row of its result.
    multiply_adds: Callable[[Use], float] = lambda use: 0
    # Its work without weights for one row, as the number of multiply-adds that take as long.
    other_work: Callable[[Use], float] = lambda use: 0
    # How many rows its result has, for one token or one pixel of the model's input.
    rows: Callable[[Use], float] = strided_rows
    # How far `verify` lets it move an output, as a share of that output's largest value, if it
    # rounds more than the original node's own arithmetic does.
    tolerance: Callable[[ir.Node], float] = lambda node: 0
    # Whether a node fails to follow a session option that has this effect. A model with such a node
    # is restored and fused again.
    ignores: Callable[[ir.Node, Effect], bool] = lambda node, effect: False
    # Whether `--accuracy-level 4` would change a node. Its model is then restored and fused again.
    could_round: Callable[[ir.Node], bool] = lambda node: False
    # If it treats each row alone, the indices of the inputs that hold its rows. graph/row_ops.py
    # says the same of stock ops.
    row_inputs: Callable[[Facts, ir.Node], Sequence[int]] = lambda facts, node: ()
    # Whether a node can be given one more input, a mask of the tokens to compute. TAKES_KEPT is the
    # attribute that says so.
    takes_kept: bool = False
    # Whether only an earlier release writes it, so that it lacks what later options need.
    is_legacy: bool = False
    # Whether it comes from `Family.match_leftovers`, so that it does not count as a fused site.
    is_leftover: bool = False
    # Describes a node that is attention without a cache, and has a batch and heads.
    attends: Callable[[ir.Node], AttentionLayout | None] = lambda node: None
    # Whether it takes the number of real tokens of each sequence in place of a mask.
    counts_tokens: bool = False
    # The rest help `verify` and `bench` to make a model's inputs. This is the number of entries in
    # the table that a node indexes, so that the token ids stay in range.
    table_size: Callable[[ir.Node], int | None] = lambda node: None
    # The head_dim of a node's cache, for models that leave that size symbolic.
    head_dim: Callable[[ir.Node], int | None] = lambda node: None
    # How many positions a node's cache must hold, if it keeps only the latest ones.
    cache_window: Callable[[ir.Node], int | None] = lambda node: None
    # The indices of the inputs that are caches or states, and may share a buffer with an output.
    cache_inputs: tuple[int, ...] = ()


@dataclass(frozen=True)
class StockOp:
    """An op of ONNX or ONNX Runtime that the report has to list if it is not fused."""

    kind: str  # the kind that the report lists it under
    # Its multiply-adds with weights, for one row of its result. None means that this node need not
    # be listed, as when it has no weights.
    multiply_adds: Callable[[Use], float | None]
    # Gives the reason why a node is left alone, if no matcher has given one.
    explain: Callable[[Use], Refused] = lambda use: Refused(
        Code.NO_KERNEL, f"no kernel takes a {use.node.op_type}"
    )
    rows: Callable[[Use], float] = strided_rows  # as in OpInfo


def weights_at(*indices: int) -> Callable[[Use], float | None]:
    """Returns a `multiply_adds` for an op that multiplies each row by all its weights.

    Of the inputs at `indices`, it counts those that are weights.
    """

    def count(use: Use) -> float | None:
        sizes = [use.size(index) for index in indices if use.is_weight(index)]
        return sum(sizes) if sizes else None

    return count
