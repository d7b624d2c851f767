"""Extracts a site's original nodes from the model as a probe, which the check can run alone."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from glufuse.fusion.probe import Constant, Probe, Step, Stored
from glufuse.fusion.site import Site
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import CASTS, DEQUANTIZERS, Facts
from glufuse.graph.shapes.constants import stored_tensor
from glufuse.graph.shapes.known import Array


def make_probe(facts: Facts, site: Site) -> Probe:
    derived = site.derived_operand(facts)
    operands = tuple(value for value in dict.fromkeys(site.operands) if value is not derived)
    computed, nodes = set(operands), []
    for node in facts.between(operands, *site.outputs):
        if not computed.isdisjoint(facts.data_inputs(node)):
            computed.update(node.outputs)
            nodes.append(node)

    constants: dict[ir.Value, Constant] = {}
    targets: dict[ir.Node, ir.Value] = {}
    exact = site.exact_constants(facts)
    for node in nodes:
        for value in facts.data_inputs(node):
            if value not in computed and value not in constants:
                constants[value] = _constant(facts, value, site, exact.get(value))
        if target := _target(node, site):
            targets[node], constants[target.source] = target.source, target

    results = [output for node in nodes for output in node.outputs]
    index = {value: n for n, value in enumerate([*operands, *constants, *results])}
    steps = tuple(_step(facts, node, index, site, targets.get(node)) for node in nodes)
    outputs = tuple(index[output] for output in site.outputs)
    return Probe(
        operands, tuple(constants.values()), steps, outputs, index[derived] if derived else None
    )


def _target(node: ir.Node, site: Site) -> Constant | None:
    """Returns a target shape for a Reshape or Expand that fits the check's samples.

    The node's own target fits only the model's sizes.
    """
    sizes = site.sample_target(node) if op_name(node) in ("Expand", "Reshape") else None
    if sizes is None:
        return None
    return Constant(ir.Value(), sizes, lambda: np.array(sizes, np.int64))


def _step(
    facts: Facts, node: ir.Node, index: dict[ir.Value, int], site: Site, target: ir.Value | None
) -> Step:
    if target:
        return Step(node.op_type, (index[facts.data_inputs(node)[0]], index[target]), 1, ())
    # Any other Reshape is one of a pair around an activation. The two cancel, so each is a copy.
    if op_name(node) in (*CASTS, "Reshape"):
        dtype = facts.dtype(node.outputs[0])
        to = ops.FLOAT32 if dtype in ops.FLOAT_TYPES else dtype or 0
        return Step("Cast", (index[facts.data_inputs(node)[0]],), 1, (("to", int(to)),))
    inputs = tuple(index[facts.through_casts(value)] if value else None for value in node.inputs)
    attributes = []
    for name, attribute in sorted(node.attributes.items()):
        is_list = isinstance(attribute.value, list)
        attributes.append((name, tuple(attribute.value) if is_list else attribute.value))
    rounding = dict(site.arithmetic)
    if site.matrices:
        # The matrix with the smallest groups decides how the input rows are quantized.
        matrix = min(site.matrices, key=lambda matrix: matrix.row_group or 0)
        if op_name(node) in (*matrix.PRODUCTS, *matrix.LOOKUPS):
            rounding.update(matrix.arithmetic)
    return Step(
        op_name(node), inputs, len(node.outputs), tuple(attributes), tuple(rounding.items())
    )


def _constant(facts: Facts, value: ir.Value, site: Site, exact: float | None = None) -> Constant:
    """Returns a constant that the site reads.

    A weight is traced back to its stored tensor without the matcher's code, so that the check does
    not repeat a mistake of the matcher.
    """
    array, node = facts.constant(value), value.producer()
    if array is not None and (array.size == 1 or not site.matrices):
        if exact is not None:
            array = np.full(array.shape, exact, np.float32)
        small = array
        return Constant(value, (small.dtype, small.shape, small.tobytes()), lambda: small)
    if (tensor := stored_tensor(value)) is not None:
        return Constant(value, value, tensor.numpy, Stored(tensor))
    if node is not None and op_name(node) in DEQUANTIZERS:
        parts = [_constant(facts, part, site) for part in facts.data_inputs(node)]
        axis, block = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
        return Constant(value, value, lambda: _dequantize(axis, block, *(p.read() for p in parts)))
    is_copy = node is not None and op_name(node) == "Max" and len(node.inputs) == 1
    if node is None or not (is_copy or op_name(node) in (*CASTS, "Reshape", "Transpose")):
        if (known := facts.constant(value)) is None:
            raise ValueError(f"it reads '{value.name}', which is neither an operand nor a constant")
        return Constant(value, value, lambda: known)
    inner = _constant(facts, facts.data_inputs(node)[0], site)
    if is_copy:
        return inner
    if node.op_type == "Transpose":
        order = node.attributes.get_ints("perm")
        return inner.then(value, lambda array: array.transpose(order))
    if node.op_type == "Reshape":
        sizes = [size or 0 for size in facts.shape(value) or ()]
        return Constant(inner.source, value, lambda: inner.read().reshape(sizes))
    dtype = facts.dtype(value) or ir.DataType.UNDEFINED
    return inner.then(value, lambda array: array.astype(dtype.numpy()))


def _dequantize(
    axis: int, block: int, codes: Array, scales: Array, zeros: Array | None = None
) -> Array:
    """Computes DequantizeLinear in float32, whatever the type of the scales."""

    def spread(array: Array) -> Array:
        wide = array.astype(np.float32)
        if block:
            return wide.take(np.arange(codes.shape[axis]) // block, axis)
        return wide.reshape(-1, *[1] * (codes.ndim - 1 - axis % codes.ndim))

    weights = codes.astype(np.float32)
    weights -= 0 if zeros is None else spread(zeros)
    weights *= spread(scales)
    return weights
