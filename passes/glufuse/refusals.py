"""Why a place is left alone: a code for programs, and a reason for people."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import onnx_ir as ir


class Code(enum.StrEnum):
    """docs/optimizing.md explains each."""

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


class Refused(Exception):
    """Raised inside a rule, for a place that is nearly a site."""

    def __init__(self, code: Code, reason: str) -> None:
        super().__init__(reason)
        self.code = code

    def at(self, kind: str, output: ir.Value) -> Refusal:
        return Refusal(kind, output, self.code, str(self))


@dataclass(frozen=True)
class Refusal:
    kind: str
    output: ir.Value
    code: Code
    reason: str
