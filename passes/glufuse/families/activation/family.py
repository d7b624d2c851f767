"""The family of activations and GLUs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from glufuse.families.activation import match, reference, table
from glufuse.families.activation.blocked_layout import blocked_values
from glufuse.families.activation.plan import activation_buffers, plan_activation
from glufuse.families.activation.site import ActivationSite
from glufuse.fusion.family import Family
from glufuse.fusion.op_info import OpInfo, Use, stated_type
from glufuse.fusion.search import Search
from glufuse.fusion.site import Site
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts
from glufuse.graph.refusals import Code, Refusal
from glufuse.graph.row_ops import is_last_axis
from glufuse.graph.shapes.known import Known
from glufuse.graph.shapes.other_ops import halved
from glufuse.session_options import Effect
from glufuse.workspace.buffers import buffer_bounds
from glufuse.workspace.plan import Bounds, LiveBuffers, Plan, PlanRequest

# For each value, ONNX Runtime's nodes take as long as this many multiply-adds.
_WORK_PER_VALUE = 20


def _infer(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    """Gate and value may broadcast, so only the sizes on which they agree are proved."""
    return [Known(stated_type(node), inputs[0].join(inputs[-1]).dims)]


def _infer_packed(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    return [Known(stated_type(node), halved(inputs[0], node.attributes.get_int("axis", -1)))]


def _work(use: Use) -> float:
    """Returns the work for one row, in multiply-adds.

    A row is a token's values along the last axis, or a pixel's along the second axis of an image.
    """
    sizes = use.facts.shape(use.node.outputs[0]) or (None,)
    return _WORK_PER_VALUE * (sizes[1 if len(sizes) == 4 else -1] or math.inf)


def _all_inputs(facts: Facts, node: ir.Node) -> Sequence[int]:
    return range(len(node.inputs))


def _packed_input(facts: Facts, node: ir.Node) -> Sequence[int]:
    return (0,) if is_last_axis(facts, node, node.attributes.get_int("axis", -1)) else ()


def _op_infos() -> dict[str, OpInfo]:
    infos = {"Swish": OpInfo("Swish", _infer, other_work=_work, row_inputs=_all_inputs)}
    for row in table.ACTIVATIONS:
        if row.glu is None or row.kind is None:
            continue
        info = OpInfo(row.kind, _infer, other_work=_work, row_inputs=_all_inputs)
        if row is table.GELU:
            info = replace(info, ignores=lambda node, effect: effect is Effect.APPROXIMATE_GELU)
        infos[row.glu] = info
        infos[f"Packed{row.glu}"] = replace(info, infer=_infer_packed, row_inputs=_packed_input)
    return infos


class ActivationFamily(Family):
    ops = _op_infos()
    kinds = tuple(dict.fromkeys(info.kind for info in ops.values()))
    reference = reference.RULES
    skipped_for: Mapping[Effect, str] = {Effect.APPROXIMATE_GELU: "GeGLU"}

    def match(self, search: Search) -> Iterator[Site | Refusal]:
        facts, options = search.facts, search.options
        blocked = set() if options.everywhere else blocked_values(facts, search.claimed)
        for result in search.walk(dict.fromkeys(match.ROOTS, match.match)):
            if not isinstance(result, ActivationSite) or not result.has_op:
                yield result
            elif not result.halves and not blocked.isdisjoint(result.inputs):
                reason = (
                    "it sits in ONNX Runtime's blocked convolution layout, which a custom node "
                    "would break"
                )
                yield Refusal(result.kind, result.output, Code.BLOCKED_LAYOUT, reason)
            else:
                yield result
                if "SwiGLU" not in options.skip and _is_shared_gate(facts, result):
                    reason = "the result of its Swish is read elsewhere"
                    yield Refusal("SwiGLU", result.output, Code.READ_ELSEWHERE, reason)

    def plan(self, request: PlanRequest) -> Plan:
        return plan_activation(request)

    def bounds(self, request: PlanRequest) -> Bounds:
        return buffer_bounds(request, activation_buffers(request))

    def live_buffers(self, request: PlanRequest) -> LiveBuffers:
        return activation_buffers(request)


def _is_shared_gate(facts: Facts, site: ActivationSite) -> bool:
    """Whether the site is a Swish that would be a GLU's gate if nothing else read its result."""
    if site.kind != "Swish" or facts.sole_reader(site.output):
        return False
    for reader in facts.readers(site.output):
        if op_name(reader) == "Mul" and not any(
            map(facts.is_constant, filter(None, reader.inputs))
        ):
            return True
    return False
