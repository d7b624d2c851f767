"""Matches and replaces CausalConvWithState, with a pair of Transposes around it.

ONNX Runtime's kernel for that op is scalar code, so every site pays.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from glufuse.families.activation import table
from glufuse.families.convolution.plan import KIND
from glufuse.fusion.op_info import OpInfo, unbounded_work
from glufuse.fusion.options import Options
from glufuse.fusion.site import ABSENT, Attribute, Inputs, NodeSpec, Pool, RoleSite, Shape
from glufuse.graph import ops
from glufuse.graph.body import Body, number
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, optional
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.shapes.known import Array, Known
from glufuse.graph.stock_nodes import (
    read_inputs,
    require_attributes,
    require_distinct,
    require_float,
)
from glufuse.weights.store import Store
from glufuse.weights.stored import Weight, read_weight
from glufuse.workspace.plan import MAX_TILE, Plan

OP = f"{ops.MICROSOFT}.CausalConvWithState"
POOL = Pool("CausalConv", 4)
MAX_STATE_LENGTH = 15
_ROLES = ("x", "past_state", "weights", "bias")
_ACTIVATIONS = {"none": table.NO_ACTIVATION, "silu": table.SWISH.name, "swish": table.SWISH.name}
_SWAP = (0, 2, 1)
# A task takes up to this many channels. Runs of a kilobyte keep the hardware prefetcher busy.
_MAX_TILE_CHANNELS, _MIN_TILE_CHANNELS, _WANTED_TILES = 256, 32, 16


@dataclass(frozen=True, eq=False)
class CausalConv(RoleSite):
    inputs: Mapping[str, ir.Value]  # x, and perhaps past_state
    results: tuple[ir.Value, ...]
    dtype: ir.DataType
    weights: Weight  # [channel, 1, tap]
    bias: Weight | None
    activation: str
    dilation: int
    channels_last: int  # the original's attribute, which also orders the state
    is_transposed: bool = False  # whether x and the result have the other order than the state

    @property
    def kind(self) -> str:
        return KIND

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return self.results

    def place(self, facts: Facts) -> ir.Value:
        return self.results[1]

    def spec(self, store: Store) -> NodeSpec:
        channels, _, taps = self.weights.shape
        attributes: dict[str, Attribute] = {
            "channels": channels,
            "taps": taps,
            "dilation": self.dilation,
            "channels_last": self.channels_last ^ self.is_transposed,
            "state_channels_last": self.channels_last,
            "has_past": int("past_state" in self.inputs),
            "biased": int(self.bias is not None),
            "activation": _ACTIVATIONS[self.activation],
            "alpha": number(1),
        }
        arrays = {} if "past_state" in self.inputs else {"past_state": ABSENT}
        arrays["weights"] = np.ascontiguousarray(self.weights.read()[:, 0].T, np.float32)
        arrays["bias"] = self.bias.read().astype(np.float32) if self.bias else ABSENT
        weights = {role: store.vector(array) for role, array in arrays.items()}
        return NodeSpec(POOL, attributes, _ROLES, weights)

    def plan(self, facts: Facts, options: Options) -> Plan:
        channels, step = self.weights.shape[0], _MIN_TILE_CHANNELS
        tile = min(max(channels // _WANTED_TILES // step * step, step), _MAX_TILE_CHANNELS)
        return Plan(tile, "channels", channels, 0, 0, 0)

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        def swapped(x: ir.Value) -> ir.Value:
            return op.Transpose(x, perm=_SWAP) if self.is_transposed else x

        weights = op.along("Unsqueeze", op.Transpose(inputs["weights"], perm=[1, 0]), [1])
        bias = inputs["bias"] if self.bias else None
        past = inputs["past_state"] if "past_state" in self.inputs else None
        # Older versions of the op lack the attributes that have their defaults here.
        stated: dict[str, Any] = {"activation": self.activation}
        stated |= {"dilation": self.dilation} if self.dilation > 1 else {}
        stated |= {"channels_last": 1} if self.channels_last else {}
        given = [swapped(inputs["x"]), weights, bias, past]
        result, present = op.contrib("CausalConvWithState", given, 2, **stated)
        return [swapped(result), present]

    def sample_shape(self, facts: Facts) -> Shape:
        return self.weights.shape

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        channels, state_length = shape[0], (shape[2] - 1) * self.dilation

        def sequence(length: int, is_channels_last: int) -> Array:
            sizes = (length, channels) if is_channels_last else (channels, length)
            return 3 * random.standard_normal((2, *sizes))

        for tokens in (1, MAX_STATE_LENGTH + 4):
            arrays = {"x": sequence(tokens, self.channels_last ^ self.is_transposed)}
            arrays["past_state"] = sequence(state_length, self.channels_last)
            yield {value: arrays[role] for role, value in self.inputs.items()}


def read_causal(facts: Facts, node: ir.Node) -> CausalConv:
    inputs = read_inputs(node, ("x", "weights", "bias", "past_state"), ("x", "weights"))
    unused = (
        "state_window",
        "state_update_capacity",
        "state_length",
        "input_channels",
        "input_channel_offset",
    )
    fixed = {"ndim": (1,), "channels_last": (0, 1), "state_channels_last": (-1,)}
    require_attributes(
        node, ["dilation"], {**fixed, **dict.fromkeys(unused, (0,)), "activation": _ACTIVATIONS}
    )
    weights = read_weight(facts, inputs.pop("weights"))
    bias = read_weight(facts, inputs.pop("bias"), "bias") if "bias" in inputs else None
    channels_last, dilation = (
        node.attributes.get_int("channels_last", 0),
        node.attributes.get_int("dilation", 1),
    )
    shape = weights.shape
    if (
        len(shape) != 3
        or shape[1] != 1
        or not 0 < shape[0] <= MAX_TILE
        or (bias and bias.shape != shape[:1])
    ):
        raise Refused(Code.MALFORMED, "its weights are not those of a depthwise convolution")
    if not 0 < dilation <= (shape[2] - 1) * dilation <= MAX_STATE_LENGTH:
        raise Refused(Code.SHAPE, f"its state is not from 1 to {MAX_STATE_LENGTH} tokens long")
    if channels_last and len(facts.shape(inputs["x"]) or ()) != 3:
        raise Refused(Code.SHAPE, "it is not known to have one axis of channels")
    if len(node.outputs) != 2 or not node.outputs[1].name:
        raise Refused(Code.VARIANT, "it does not give just its result and its state")
    operands = {role: facts.through_casts(value) for role, value in inputs.items()}
    require_distinct(operands.values())
    dtype, activation = (
        require_float(facts, inputs["x"]),
        node.attributes.get_string("activation", "none"),
    )
    site = CausalConv(
        operands, tuple(node.outputs), dtype, weights, bias, activation, dilation, channels_last
    )
    return _with_transposes(facts, site)


def _with_transposes(facts: Facts, site: CausalConv) -> CausalConv:
    before, after = site.inputs["x"].producer(), facts.sole_reader(site.results[0])
    source = optional(before, 0) if before else None
    if source is None or after is None or not (_swaps(before) and _swaps(after)):
        return site
    inputs = {**site.inputs, "x": facts.through_casts(source)}
    extended = dataclasses.replace(
        site, inputs=inputs, results=(after.outputs[0], site.results[1]), is_transposed=True
    )
    return extended if facts.is_exclusive(extended) else site


def _swaps(node: ir.Node | None) -> bool:
    return (
        node is not None
        and op_name(node) == "Transpose"
        and tuple(node.attributes.get_ints("perm", ())) == _SWAP
    )


def _infer(node: ir.Node, inputs: Sequence[Known]) -> list[Known]:
    state = inputs[1].dims if node.attributes.get_int("has_past") else (None,) * 3
    return [Known(ops.FLOAT32, inputs[0].dims), Known(ops.FLOAT32, state)]


INFO = OpInfo(KIND, _infer, lambda use: use.size(2), other_work=unbounded_work, cache_inputs=(1,))
