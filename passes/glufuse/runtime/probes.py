"""A site alone, before and after, as two small models; and seeded inputs for them.

Weights are inputs of these models, so sites that differ only in their weights share them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from glufuse import ops
from glufuse.match.constants import stored_tensor
from glufuse.match.facts import Facts
from glufuse.match.sites import Array, Site
from glufuse.rewrite.nodes import Replacement
from glufuse.runtime.library import SAFE_IR_VERSION, loadable_opset

# Several vectors and a tail at every width.
_LONG_AXIS = 531
_SHORT_AXIS = 3
# One row takes the streaming path, and these many the blocked one.
_BLOCK_ROWS = (1, 27)
# Enough large elements to overflow an int32 sum.
_OVERFLOWING_LENGTH = 70_001


@dataclass(frozen=True)
class Probe:
    original: bytes
    fused: bytes
    weights: list[ir.Value]  # that the original reads, after the site's operands


def make_probe(facts: Facts, replacement: Replacement) -> Probe:
    site = replacement.site
    stored = [weight.source for weight in site.block.stored] if site.block else []
    originals = _with_weight_steps(facts, site, stored)
    read = [value for node in originals for value in facts.data_inputs(node)]
    weights = [
        value
        for value in dict.fromkeys(read)
        if value not in site.operands
        and (value in stored or (site.block and stored_tensor(value) is not None))
        and (value in stored or facts.constant(value) is None)
    ]
    opsets = {
        domain: facts.opsets[domain] for domain in sorted({"", *(n.domain for n in originals)})
    }
    # The same value may be both gate and value; each operand still gets an input.
    values = [*site.operands, *weights]
    original = _model(facts, originals, values, site, opsets)

    inputs = [ir.val(f"in{n}", site.dtype) for n in range(len(site.operands))]
    inputs += [
        ir.val(f"in{len(inputs) + n}", t.dtype) for n, t in enumerate(replacement.weights.values())
    ]
    count = len(site.operands)
    nodes = replacement.make_nodes(inputs[:count], inputs[count:])
    # Without the op's function, only the kernel can run the node.
    imports = {"": loadable_opset(opsets[""]), ops.DOMAIN: ops.VERSION}
    fused = _serialize(nodes, inputs, [], facts.dtype(site.output), imports)
    return Probe(original, fused, weights)


def _with_weight_steps(facts: Facts, site: Site, stored: list[ir.Value]) -> list[ir.Node]:
    """The site's nodes. Tiny weights count as constants there, so their Casts are added."""
    nodes = facts.between(site.operands, site.output)
    steps: list[ir.Node] = []
    for value in (value for node in nodes for value in facts.data_inputs(node)):
        chain = []
        while value not in stored and (node := value.producer()) and node.op_type in _CASTS:
            chain.append(node)
            value = facts.data_inputs(node)[0]
        steps += reversed(chain) if value in stored else ()
    return list(dict.fromkeys([*(step for step in steps if step not in nodes), *nodes]))


_CASTS = ("Cast", "CastLike", "Identity")


def _model(
    facts: Facts, nodes: list[ir.Node], values: list[ir.Value], site: Site, opsets: dict[str, int]
) -> bytes:
    inputs = [ir.val(f"in{index}", facts.dtype(value)) for index, value in enumerate(values)]
    for value, weight in zip(
        values[len(site.operands) :], inputs[len(site.operands) :], strict=True
    ):
        weight.shape = ir.Shape(facts.shape(value) or ())
    copies = dict(zip(reversed(values), reversed(inputs), strict=True))
    constants: list[ir.Value] = []

    def copy_of(value: ir.Value) -> ir.Value:
        if value not in copies:
            tensor, array = stored_tensor(value), facts.constant(value)
            if array is None:  # a long list of indices, or CastLike's example of a type
                dtype = facts.dtype(value) or site.dtype
                array = np.zeros((), dtype.numpy()) if tensor is None else tensor.numpy()
            name = f"constant{len(constants)}"
            copies[value] = ir.Value(name=name, const_value=ir.tensor(array, name=name))
            constants.append(copies[value])
        return copies[value]

    cloned = []
    for node in nodes:
        operands = [copy_of(value) if value else None for value in node.inputs]
        attributes = list(node.attributes.values())
        cloned.append(
            ir.Node(node.domain, node.op_type, operands, attributes, num_outputs=len(node.outputs))
        )
        copies.update(zip(node.outputs, cloned[-1].outputs, strict=True))
    return _serialize(cloned, inputs, constants, facts.dtype(site.output), opsets)


def _serialize(
    nodes: list[ir.Node],
    inputs: list[ir.Value],
    constants: list[ir.Value],
    dtype: ir.DataType | None,
    opsets: dict[str, int],
) -> bytes:
    if dtype == ops.BFLOAT16:  # which ONNX Runtime cannot hand to numpy
        dtype = ops.FLOAT32
        nodes = [*nodes, ir.node("Cast", nodes[-1].outputs, {"to": int(dtype)})]
    output = nodes[-1].outputs[0]
    output.type = ir.TensorType(dtype or ops.FLOAT32)
    graph = ir.Graph(
        inputs, [output], nodes=nodes, initializers=constants, opset_imports=opsets, name="probe"
    )
    proto: onnx.ModelProto = ir.to_proto(ir.Model(graph, ir_version=SAFE_IR_VERSION))
    return proto.SerializeToString()


def shapes_for(facts: Facts, site: Site) -> list[tuple[int, ...]]:
    """Small shapes of the site's rank, with the real size on each axis that the site relies on."""
    dims = facts.shape(site.inputs[0])
    rank = 2 if dims is None else len(dims)
    if site.block:
        ones, depth = (1,) * (rank - 2), site.block.gate.depth
        return [(*ones, rows, depth)[-rank:] for rows in _BLOCK_ROWS]
    shape = [_SHORT_AXIS if axis >= rank - 4 else 1 for axis in range(rank)]
    for axis, dim in enumerate(dims or ()):
        if isinstance(dim, int):
            shape[axis] = min(dim, shape[axis])
    if site.halves:
        shape[site.halves.axis] = site.halves.size
    elif site.gate_bias:
        shape[-1] = _LONG_AXIS
    elif site.kind == "ReduceXorSum" and rank:
        shape[-1] = _OVERFLOWING_LENGTH
    elif rank:
        shape[int(site.attributes.get("axis", -1))] = _LONG_AXIS
    return [tuple(shape)]


def draw_inputs(
    site: Site, shapes: Sequence[tuple[int, ...]], scale: float
) -> Iterator[list[Array]]:
    """Arrays for the site's operands. Every call gives the same ones."""
    random = np.random.default_rng(0)
    for shape in shapes:
        if site.kind == "ReduceXorSum":
            a, b = (random.integers(-(2**15), 2**15, shape, np.int16) for _ in range(2))
            cases = [[a, b], [a >> 12, b >> 12], [a & 0x7FFF | 0x7F00, b & 0xFF]]
        else:
            # Wide enough to reach an activation's tails and gpt-oss's limits.
            spread = scale * (1 if site.block else 4)
            sizes = [shape] * len(site.inputs) + ([shape[-1:]] if site.gate_bias else [])
            cases = [[spread * random.standard_normal(size) for size in sizes]]
        for arrays in cases:
            by_value = dict(zip(site.operands, arrays, strict=True))
            yield [np.asarray(by_value[value], site.dtype.numpy()) for value in site.operands]
