"""Why a place is left alone: a code for programs, and a reason for people."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir


class Code(enum.StrEnum):
    """The categories of refusal, which docs/report.md explains."""

    READ_ELSEWHERE = "read_elsewhere"
    NOT_CONSTANT = "not_constant"
    NEAR_MISS = "near_miss"
    INCOMPLETE = "incomplete"
    TYPE = "type"
    SHAPE = "shape"
    FORMAT = "format"
    VARIANT = "variant"
    MALFORMED = "malformed"
    RUNTIME = "runtime"
    BUDGET = "budget"
    CHECK = "check"
    BLOCKED_LAYOUT = "blocked_layout"
    QUANTIZER = "quantizer"
    HELD_TWICE = "held_twice"
    NO_GAIN = "no_gain"
    SKIPPED = "skipped"
    NO_KERNEL = "no_kernel"
    UNKNOWN_OP = "unknown_op"


class Refused(Exception):
    """Raised inside a matching rule, for nodes that almost form a site but cannot be fused."""

    def __init__(self, code: Code, reason: str) -> None:
        super().__init__(reason)
        self.code = code

    def at(self, kind: str, output: ir.Value, nodes: Iterable[ir.Node] = ()) -> Refusal:
        """Returns this reason as the refusal of a site of this kind that would give `output`."""
        return Refusal(kind, output, self.code, str(self), tuple(nodes))


@dataclass(frozen=True)
class Refusal:
    kind: str
    output: ir.Value
    code: Code
    reason: str
    # The nodes that the refusal is about. If empty, it is about the producer of `output`.
    nodes: tuple[ir.Node, ...] = ()


SKIPPED = Refused(Code.SKIPPED, "its kind was skipped")
