"""Growing a GLU into its block, down(act(x Wgate) * (x Wup)). It is legal if:

1. gate and value are projections of one input, or the halves of one projection's columns;
2. the GLU's only reader is a third projection;
3. all three have constant weights and biases, in one format;
4. nothing else reads a result inside the block.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx_ir as ir

from glufuse.match.facts import Facts
from glufuse.match.projections import read_projection, with_bias
from glufuse.match.sites import Block, Projection, Refused, Site, number
from glufuse.shapes.known import Array

# A MatMul and an Add, with no-op Casts around each.
_MOST_STEPS_TO_OUTPUT = 8
_SLICE_ATTRIBUTES = ("axis", "gate_slice", "value_slice")


def grow(facts: Facts, glu: Site, claimed: set[ir.Node]) -> Site | None:
    """None if no projection feeds the GLU; a refusal if the block is there but cannot be fused."""
    pair = _gate_and_value(facts, glu)
    if pair is None:
        return None
    gate, value = pair
    output, down = _down(facts, glu.output, claimed)
    if (gate.depth, gate.size) != (value.depth, value.size) or down.depth != gate.size:
        raise Refused("the sizes of its projections do not fit together")
    if facts.dtype(gate.input) != glu.dtype:
        raise Refused("its projections compute in another type")
    if len({_format(projection) for projection in (gate, value, down)}) > 1:
        raise Refused("its projections mix weight formats")
    sizes = {"input_size": gate.depth, "hidden_size": gate.size, "output_size": down.size}
    attributes: dict[str, int | Array] = {
        **{name: x for name, x in glu.attributes.items() if name not in _SLICE_ATTRIBUTES},
        **sizes,
        "sizes": np.array(list(sizes.values()), np.int64),
        "gate_scale": number(gate.scale),
        "value_scale": number(value.scale),
        "output_scale": number(down.scale),
        "weight_type": int(glu.dtype),
    }
    if parts := gate.quantization:
        attributes |= {"block_size": parts.block_size, "accuracy_level": parts.accuracy_level}
    assert glu.gate is not None
    block = Block(gate, value, down)
    name = f"{glu.gate.name}MLP"
    site = Site("MLP", name, (gate.input,), output, glu.dtype, attributes, glu.gate, block=block)
    facts.require_exclusive(site)
    return site


def _gate_and_value(facts: Facts, glu: Site) -> tuple[Projection, Projection] | None:
    projections = [read_projection(facts, operand) for operand in glu.inputs]
    gate, value = projections[0], projections[-1]
    if gate is None or value is None:
        if gate or value:
            raise Refused("only one of gate and value is a projection")
        return None
    if glu.halves is not None:
        if glu.halves.axis != -1:
            raise Refused("gate and value divide the projection's rows, not its columns")
        return _columns(gate, glu.halves.gate), _columns(gate, glu.halves.value)
    if gate.input is not value.input:
        raise Refused("gate and value are projections of different inputs")
    if glu.gate_bias:
        gate = with_bias(facts, gate, glu.gate_bias)
    scale, bias = gate.scale * glu.gate_scale, gate.bias * np.float32(glu.gate_scale)
    return dataclasses.replace(gate, scale=scale, bias=bias), value


def _columns(projection: Projection, columns: slice) -> Projection:
    return dataclasses.replace(projection, columns=columns, bias=projection.bias[columns])


def _down(facts: Facts, hidden: ir.Value, claimed: set[ir.Node]) -> tuple[ir.Value, Projection]:
    """The last value after `hidden` that is still a projection of it."""
    found = None
    reason = "no down projection reads its result"
    if facts.sole_reader(hidden) is None and facts.readers(hidden):
        reason = "its hidden layer is read elsewhere"
    value = hidden
    for _ in range(_MOST_STEPS_TO_OUTPUT):
        reader = facts.sole_reader(value)
        if reader is None or len(reader.outputs) != 1:
            break
        value = reader.outputs[0]
        if facts.through_casts(value) is not value:
            continue
        if reader in claimed:
            reason = "what reads its result is part of another site"
            break
        try:
            projection = read_projection(facts, value)
        except Refused as refusal:
            reason = str(refusal)
            break
        if projection is None or projection.input is not hidden:
            break
        found = value, projection
    if found is None:
        raise Refused(reason)
    return found


def _format(projection: Projection) -> tuple[int, int, bool] | None:
    parts = projection.quantization
    return (parts.block_size, parts.accuracy_level, bool(parts.zero_points)) if parts else None
