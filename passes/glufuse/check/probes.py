"""A site's original nodes, cut out of the model as a list of steps in float32.

Constants and weights are inputs of the steps, so sites that differ only in those share them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from glufuse import ops
from glufuse.facts import CASTS, DEQUANTIZERS, Facts
from glufuse.families.attention import Attention
from glufuse.families.elementwise import Elementwise
from glufuse.families.site import Site
from glufuse.graphs import op_name
from glufuse.shapes.constants import stored_tensor
from glufuse.shapes.known import Array

_MOST_DERIVING_NODES = 32
# Up to powers of two and reciprocals, which exporters move in and out of them.
_GELU_CONSTANTS = (math.sqrt(2), ops.GELU_SCALE, ops.GELU_CUBIC, ops.GELU_SCALE * ops.GELU_CUBIC)


@dataclass(frozen=True)
class Step:
    op: str
    # Indices among the operands, the constants, and then the outputs of the steps.
    inputs: tuple[int | None, ...]
    outputs: int
    attributes: tuple[tuple[str, Any], ...]
    rounding: tuple[tuple[str, int], ...] = ()  # that the fused node adds, as further attributes


@dataclass(frozen=True)
class Stored:
    tensor: ir.TensorProtocol
    convert: Callable[[Array], Array] = np.asarray  # from any block of it to that of a constant

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape.numpy())


@dataclass(frozen=True)
class Constant:
    source: ir.Value
    identity: object  # equal for equal contents
    read: Callable[[], Array]
    stored: Stored | None = None

    def then(self, value: ir.Value, step: Callable[[Array], Array]) -> Constant:
        """After a step that applies to any block as it does to the whole."""
        stored = self.stored
        moved = stored and Stored(stored.tensor, lambda block: step(stored.convert(block)))
        return Constant(self.source, value, lambda: step(self.read()), moved)


@dataclass(frozen=True)
class Probe:
    operands: tuple[ir.Value, ...]  # the site's, each once, but for a value derived from the gate
    constants: tuple[Constant, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # the indices of the site's outputs
    derived: int | None  # and of that value


def make_probe(facts: Facts, site: Site, elementwise: Collection[str]) -> Probe:
    derived = site.operands[1] if _value_follows_gate(facts, site, elementwise) else None
    operands = tuple(value for value in dict.fromkeys(site.operands) if value is not derived)
    computed, nodes = set(operands), []
    for node in facts.between(operands, *site.outputs):
        if not computed.isdisjoint(facts.data_inputs(node)):
            computed.update(node.outputs)
            nodes.append(node)

    constants: dict[ir.Value, Constant] = {}
    targets: dict[ir.Node, ir.Value] = {}
    gelu_nodes = site.gelu_nodes(facts)
    for node in nodes:
        is_gelu_factor = node in gelu_nodes and node.op_type in ("Mul", "Div")
        for value in facts.data_inputs(node):
            if value not in computed and value not in constants:
                constants[value] = _constant(facts, value, site, is_gelu_factor)
        if target := _target(node, site):
            targets[node], constants[target.source] = target.source, target

    results = [output for node in nodes for output in node.outputs]
    index = {value: n for n, value in enumerate([*operands, *constants, *results])}
    steps = tuple(_step(facts, node, index, site, targets.get(node)) for node in nodes)
    outputs = tuple(index[output] for output in site.outputs)
    return Probe(
        operands, tuple(constants.values()), steps, outputs, index[derived] if derived else None
    )


def _value_follows_gate(facts: Facts, site: Site, elementwise: Collection[str]) -> bool:
    """As in a squared ReLU. The activation may pass through such a value, so it is not free."""
    if (
        not isinstance(site, Elementwise)
        or len(site.inputs) != 2
        or site.inputs[0] is site.inputs[1]
    ):
        return False
    pending, reaches_gate = [site.inputs[1]], False
    for _ in range(_MOST_DERIVING_NODES):
        if not pending:
            return reaches_gate
        value = pending.pop()
        node = value.producer()
        if value is site.inputs[0]:
            reaches_gate = True
        elif facts.scalar(value) is None:
            if node is None or op_name(node) not in elementwise:
                return False
            if facts.dtype(value) not in ops.FLOAT_TYPES:
                return False
            pending += facts.data_inputs(node)
    return False


def _target(node: ir.Node, site: Site) -> Constant | None:
    """A Reshape's or an Expand's own target is for the model's sizes, not for the samples'."""
    if not isinstance(site, Attention) or op_name(node) not in ("Expand", "Reshape"):
        return None
    sizes = site.sample_target(node.outputs[0], only_repeats=node.op_type == "Expand")
    return Constant(ir.Value(), sizes, lambda: np.array(sizes, np.int64))


def _step(
    facts: Facts, node: ir.Node, index: dict[ir.Value, int], site: Site, target: ir.Value | None
) -> Step:
    if target:
        return Step(node.op_type, (index[facts.data_inputs(node)[0]], index[target]), 1, ())
    # Any other Reshape is one of a pair that cancels, around an activation.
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
    # The matrix with the smallest groups decides how rows are rounded.
    for matrix in sorted(site.matrices, key=lambda matrix: matrix.row_group or 0)[:1]:
        if op_name(node) in (*matrix.PRODUCTS, *matrix.LOOKUPS):
            rounding.update(matrix.arithmetic)
    return Step(
        op_name(node), inputs, len(node.outputs), tuple(attributes), tuple(rounding.items())
    )


def _constant(facts: Facts, value: ir.Value, site: Site, is_gelu_factor: bool) -> Constant:
    """It follows the steps to a weight itself, to repeat no mistake of the matcher."""
    array, node = facts.constant(value), value.producer()
    if array is not None and (array.size == 1 or not site.matrices):
        if is_gelu_factor and array.size == 1:
            array = np.full(array.shape, _unrounded(array.item(), site.dtype), np.float32)
        small = array
        return Constant(value, (small.dtype, small.shape, small.tobytes()), lambda: small)
    if (tensor := stored_tensor(value)) is not None:
        return Constant(value, value, tensor.numpy, Stored(tensor))
    if node is not None and op_name(node) in DEQUANTIZERS:
        parts = [_constant(facts, part, site, False) for part in facts.data_inputs(node)]
        axis, block = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
        return Constant(value, value, lambda: _dequantize(axis, block, *(p.read() for p in parts)))
    is_copy = node is not None and op_name(node) == "Max" and len(node.inputs) == 1
    if node is None or not (is_copy or op_name(node) in (*CASTS, "Reshape", "Transpose")):
        if (known := facts.constant(value)) is None:
            raise ValueError(f"it reads '{value.name}', which is neither an operand nor a constant")
        return Constant(value, value, lambda: known)
    inner = _constant(facts, facts.data_inputs(node)[0], site, False)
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
    """In float32, whatever the scales' type."""

    def spread(array: Array) -> Array:
        wide = array.astype(np.float32)
        if block:
            return wide.take(np.arange(codes.shape[axis]) // block, axis)
        return wide.reshape(-1, *[1] * (codes.ndim - 1 - axis % codes.ndim))

    weights = codes.astype(np.float32)
    weights -= 0 if zeros is None else spread(zeros)
    weights *= spread(scales)
    return weights


def _unrounded(number: float, dtype: ir.DataType) -> float:
    """GELU's own constant, if `number` is one that a 16-bit model has rounded.

    In bfloat16 that rounding moves the result as far as erf's GELU lies from tanh's.
    """
    if dtype.itemsize != 2 or not 0 < abs(number) < math.inf:
        return number
    candidates = []
    for exact in (x for constant in _GELU_CONSTANTS for x in (constant, 1 / constant)):
        candidates.append(
            math.copysign(exact * 2.0 ** round(math.log2(abs(number) / exact)), number)
        )
    nearest = min(candidates, key=lambda candidate: abs(candidate - number))
    return nearest if abs(nearest - number) <= ops.epsilon(dtype) * abs(number) else number
