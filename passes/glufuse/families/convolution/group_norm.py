"""The site for a group normalization with its activation, and the matcher that finds it.

It is matched as PyTorch spells it: an InstanceNormalization between two Reshapes, and then a scale
and a shift for each channel. compound_ops.py gives that spelling to all the others.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.families.activation.site import ActivationSite, epilogue_attributes
from glufuse.families.convolution import affine, layouts
from glufuse.families.convolution.plan import MAX_NORM_BANDS, norm_workspace
from glufuse.families.convolution.site import ChannelsLastSite
from glufuse.fusion.options import Options
from glufuse.fusion.site import Attribute, Inputs, NodeSpec, Pool, Shape
from glufuse.graph.body import Body, float_reference
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, operands
from glufuse.graph.patterns import next_reader
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.shapes.known import Array
from glufuse.graph.stock_nodes import read_finite, require_float
from glufuse.weights.store import Store
from glufuse.weights.stored import read_weight
from glufuse.workspace.plan import Plan

POOL = Pool("GroupNorm", 6)
OP = "InstanceNormalization"
# A model may only declare its channels, and the check's samples grow with them.
_MAX_CHANNELS = 1 << 16
_SAMPLED_SIDES = (5, 7)


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupNorm(ChannelsLastSite):
    x: ir.Value
    grouping: ir.Node  # the Reshape into groups
    image_rank: int
    groups: int
    epsilon: float
    scales: Array
    shifts: Array
    activation: ActivationSite | None = None
    result: ir.Value
    dtype: ir.DataType

    @property
    def rank(self) -> int:
        return self.image_rank

    @property
    def channels(self) -> int:
        return len(self.scales)

    @property
    def operands(self) -> tuple[ir.Value, ...]:
        return (self.x,)

    def spec(self, store: Store) -> NodeSpec:
        attributes: dict[str, Attribute] = {
            "groups": self.groups,
            "grouped_shape": np.array([0, self.groups, -1], np.int64),
            "epsilon": self.epsilon,
            **epilogue_attributes(self.activation),
        }
        vectors = {"scale": self.scales, "shift": self.shifts}
        weights = {role: store.vector(x.astype(np.float32)) for role, x in vectors.items()}
        return NodeSpec(POOL, attributes, ["x", *weights], weights)

    def connect(self, op: Body, operands: Sequence[ir.Value]) -> Inputs:
        return {"x": self.to_last(op, operands[0])}

    @property
    def min_workspace(self) -> int:
        return norm_workspace(self.channels, 1)

    def plan(self, facts: Facts, options: Options) -> Plan:
        own, shared = self.min_workspace, norm_workspace(self.channels, MAX_NORM_BANDS)
        return Plan(1, "pixels", None, own, own, own, {"shared_workspace_bytes": shared})

    def body(self, op: Body, inputs: Inputs) -> Sequence[ir.Value]:
        x, grouped_shape = self.to_first(op, inputs["x"]), op.parameter("grouped_shape")
        one, zero = (op.Expand(op.number(number), op.entry(grouped_shape, 1)) for number in (1, 0))
        grouped = op.Reshape(x, grouped_shape)
        normal = op.InstanceNormalization(grouped, one, zero, epsilon=float_reference("epsilon"))
        scale, shift = (self.per_channel(op, inputs[role]) for role in ("scale", "shift"))
        result = op.Add(op.Mul(op.Reshape(normal, op.Shape(x)), scale), shift)
        if self.activation:
            result = self.activation.function.record(op, result)
        return [self.to_last(op, result)]

    def exact_constants(self, facts: Facts) -> Mapping[ir.Value, float]:
        return self.activation.exact_constants(facts) if self.activation else {}

    def sample_target(self, node: ir.Node) -> Shape | None:
        return (2, self.groups, -1) if node is self.grouping else self._sampled

    def sample_shape(self, facts: Facts) -> Shape:
        return self._sampled

    @property
    def _sampled(self) -> Shape:
        return (2, self.channels, *_SAMPLED_SIDES[: self.rank - 2])

    def draw(self, random: np.random.Generator, shape: Shape) -> Iterator[dict[ir.Value, Array]]:
        offsets = random.standard_normal((*shape[:2], *[1] * (self.rank - 2)))
        x = random.standard_normal(shape) + offsets
        # Only small values show whether epsilon is right.
        x[0] *= 2.0**-8
        yield {self.x: x}


def is_group_norm(facts: Facts, node: ir.Node) -> bool:
    if op_name(node) != OP or len(node.outputs) != 1 or not node.inputs or not node.inputs[0]:
        return False
    before = facts.through_casts(node.inputs[0]).producer()
    return op_name(before) == op_name(next_reader(facts, node.outputs[0])) == "Reshape"


def read_group_norm(
    facts: Facts, node: ir.Node, activations: Mapping[ir.Value, ActivationSite]
) -> GroupNorm:
    """`activations` maps the input of each activation to its site."""
    grouped, *parameters = operands(node, 3)
    grouping, back = facts.through_casts(grouped).producer(), next_reader(facts, node.outputs[0])
    assert grouping is not None and back is not None
    x = facts.through_casts(operands(grouping, 1)[0])
    sizes, groups = facts.symbols.shape(x) or (), facts.symbols.shape(grouped) or ()
    if len(sizes) not in layouts.RANKS or len(groups) < 3:
        raise Refused(Code.SHAPE, "it is not known to normalize images or sequences")
    channels, count = sizes[1].number or 0, groups[1].number or 0
    if not 0 < count <= channels <= _MAX_CHANNELS or channels % count or groups[0] != sizes[0]:
        raise Refused(Code.SHAPE, "its Reshape is not known to group each image's channels")
    if facts.symbols.shape(back.outputs[0]) != sizes:
        raise Refused(Code.SHAPE, "its result is not known to get back the shape of its input")
    scales, shifts = (read_weight(facts, value, "scale").read() for value in parameters)
    epsilon = read_finite(node, "epsilon", 1e-5)
    if not scales.shape == shifts.shape == (count,) or epsilon <= 0:
        raise Refused(Code.MALFORMED, "its scale or bias does not fit, or epsilon is not positive")
    scales, shifts = (
        each.astype(np.float64).repeat(channels // count) for each in (scales, shifts)
    )
    start = affine.Affine(scales, shifts, back.outputs[0])
    folded = affine.fold(facts, start, len(sizes), activations)
    site = GroupNorm(
        x=x,
        grouping=grouping,
        image_rank=len(sizes),
        groups=count,
        epsilon=epsilon,
        scales=folded.scales,
        shifts=folded.shifts,
        result=folded.result,
        dtype=require_float(facts, x),
    )
    facts.require_exclusive(site)
    activation = activations.get(site.result)
    grown = activation and dataclasses.replace(
        site, activation=activation, result=activation.result
    )
    return grown if grown and facts.is_exclusive(grown) else site
