"""The accuracy at which the installed ONNX Runtime multiplies by dequantized weights.

It rewrites some DequantizeLinear and MatMul pairs as MatMulNBits, which rounds their rows to 8
bits. Which pairs it rewrites depends on its version and on details of the graph around them. So we
find out by running a small trial model that has the same nodes.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from glufuse import library
from glufuse.graph import ops
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, optional
from glufuse.graph.shapes.constants import stored_tensor
from glufuse.graph.shapes.known import Array

_N, _BLOCKS, _ROWS = 32, 4, 2
_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 16, 1024
# ONNX Runtime merges equal constants of up to this size, which are then shared.
_MAX_MERGED_SIZE = 8
_MAX_RANK = 4
_MAX_COPIES = 8


class _Node(NamedTuple):
    domain: str
    op_type: str
    attributes: tuple[tuple[str, Any], ...]


class _Operand(NamedTuple):
    dtype: ir.DataType
    shape: tuple[int | str, ...]  # in the trial model
    is_stored: bool = True
    is_shared: bool = False
    has_twin: bool = False  # another constant of the model is equal to it


class _Pattern(NamedTuple):
    """Everything about a product that the trial model reproduces. Equal patterns share a trial."""

    opset: int
    dequantizer: _Node
    tensors: tuple[_Operand, ...]
    transposes: tuple[tuple[int, ...] | None, ...]  # the `perm` of each after the dequantizer
    is_transposed: bool  # whether the codes are stored as [N, K]
    product: _Node
    x: _Operand
    bias: _Operand | None  # the third input of a Gemm
    addend: _Operand | None  # the other input of an Add after the product


def level(facts: Facts, dequantizer: ir.Node, product: ir.Node) -> int:
    """Returns the `accuracy_level` at which ONNX Runtime would run this product: 4 or 0."""
    pattern = _pattern_of(facts, dequantizer, product)
    return ops.INTEGER_ACCURACY_LEVEL if pattern and _rounds_rows(pattern) else 0


def _pattern_of(facts: Facts, dequantizer: ir.Node, product: ir.Node) -> _Pattern | None:
    """Describes a product for the trial, or returns None if ONNX Runtime never rewrites it."""
    x, read = optional(product, 0), optional(product, 1)
    if not x or not read or op_name(product) not in ("MatMul", "Gemm"):
        return None
    path = _transposes_between(facts, dequantizer, read)
    block_size = dequantizer.attributes.get_int("block_size", 0)
    if path is None or block_size > _MAX_BLOCK_SIZE:
        return None
    if any(node.graph is not product.graph for node in (dequantizer, *path)):
        return None
    orders = [node.attributes.get_ints("perm") for node in path]
    swaps = sum(order is None or order[0] == 1 for order in orders)
    is_transposed = (swaps + bool(product.attributes.get_int("transB"))) % 2 == 1
    is_read_elsewhere = any(len(facts.readers(n.outputs[0])) > 1 for n in (dequantizer, *path))
    K, values = _BLOCKS * max(block_size, _MIN_BLOCK_SIZE), list(filter(None, dequantizer.inputs))
    tensors = []
    for index, value in enumerate(map(facts.through_casts, values)):
        # ONNX Runtime's rewrite fails or crashes on the tensors of an outer graph.
        if (tensor := stored_tensor(value)) is None or value.graph is not product.graph:
            return None
        shape = tuple(tensor.shape.numpy())
        if index == 0 or block_size:
            shape = (_BLOCKS if index else K, _N)[:: -1 if is_transposed else 1]
        elif tensor.size > 1:
            # Older versions abort on a Transpose without `perm` here, and newer ones leave it.
            if None in orders:
                return None
            shape = (_N,)
        is_shared = is_read_elsewhere or len(facts.readers(value)) > 1
        has_twin = tensor.size <= _MAX_MERGED_SIZE and facts.has_equal_constant(value)
        # In the trial model this tensor is too large to be merged with its twin, so the two are one
        # shared tensor from the start.
        is_shared |= has_twin and tensor.size > 1
        tensors.append(_Operand(tensor.dtype, shape, True, is_shared, has_twin))

    def operand(value: ir.Value | None, last: int) -> _Operand | None:
        if value is None:
            return None
        hint = facts.hint(value)
        sizes = hint.sizes[-_MAX_RANK:] if hint else [None, None]
        shape = [
            f"size{len(sizes) - n}" if s is None else min(s, _ROWS) for n, s in enumerate(sizes)
        ]
        shape[-1:] = [1 if size == 1 and last == _N else last for size in sizes[-1:]]
        is_stored = facts.is_constant(value) and None not in sizes
        return _Operand(tensors[1].dtype, tuple(shape), is_stored)

    rows = operand(x, K)
    assert rows is not None
    return _Pattern(
        library.loadable_opset(facts.opsets[""]),
        _node(dequantizer),
        tuple(tensors),
        tuple(None if order is None else tuple(order) for order in orders),
        is_transposed,
        _node(product),
        rows._replace(is_stored=False),
        operand(optional(product, 2), _N),
        operand(_addend(facts, product.outputs[0]), _N),
    )


def _transposes_between(facts: Facts, dequantizer: ir.Node, read: ir.Value) -> list[ir.Node] | None:
    """Returns the Transposes from `dequantizer` to `read`, or None if another op lies between."""
    path: list[ir.Node] = []
    while (node := facts.through_casts(read).producer()) is not dequantizer:
        if node is None or op_name(node) != "Transpose" or not (source := optional(node, 0)):
            return None
        path.insert(0, node)
        read = source
    return path


def _node(node: ir.Node) -> _Node:
    numbers = []
    for name, attribute in node.attributes.items():
        if isinstance(attribute.value, int | float):
            numbers.append((name, attribute.value))
    return _Node(node.domain, node.op_type, tuple(numbers))


def _addend(facts: Facts, result: ir.Value) -> ir.Value | None:
    """Returns what an Add adds to the product. ONNX Runtime may first merge the two into a Gemm."""
    value = result
    for _ in range(_MAX_COPIES):
        reader = facts.sole_reader(value)
        if reader is None or not reader.outputs:
            break
        if op_name(reader) == "Add":
            return next((other for other in reader.inputs if other is not value), None)
        value = reader.outputs[0]
        if facts.through_casts(value) is not result:
            break
    return None


@functools.cache
def _rounds_rows(pattern: _Pattern) -> bool:
    """Whether ONNX Runtime rounds the rows to 8 bits when it runs the trial model.

    Only the small values of each row meet nonzero weights. Rounding to 8 bits turns those values to
    zero, and so the whole result.
    """
    trial = _TrialModel(pattern)
    try:
        session = library.open_session(
            trial.model(), library.session_options(plugin=False, threads=1)
        )
        return not library.run(session, trial.feeds)[0].any()
    except Exception:  # ONNX Runtime's errors share no base class
        return False


class _TrialModel:
    def __init__(self, pattern: _Pattern) -> None:
        self._pattern, self.feeds = pattern, dict[str, Array]()
        self._inputs: list[ir.Value] = []
        self._stored: list[ir.Value] = []

    def _value(self, operand: _Operand, content: Array | int) -> ir.Value:
        name = f"v{len(self._inputs) + len(self._stored)}"
        sizes = [_ROWS if isinstance(size, str) else size for size in operand.shape]
        array = np.broadcast_to(content, sizes).astype(operand.dtype.numpy(), order="C")
        value = ir.val(name, operand.dtype, operand.shape)
        if operand.is_stored:
            value.const_value = ir.tensor(array, name=name)
            self._stored.append(value)
        else:
            self.feeds[name] = array
            self._inputs.append(value)
        return value

    def _record(self, tape: ir.tape.Tape) -> list[ir.Value]:
        """Records the product, and if needed a second that reads its shared tensors and twins."""
        pattern = self._pattern

        def add(node: _Node, *inputs: ir.Value) -> ir.Value:
            return tape.op(node.op_type, inputs, dict(node.attributes), domain=node.domain)

        def multiply(rows: ir.Value, tensors: list[ir.Value], *bias: ir.Value) -> ir.Value:
            matrix = add(pattern.dequantizer, *tensors)
            for order in pattern.transposes:
                matrix = tape.op("Transpose", [matrix], {} if order is None else {"perm": order})
            return add(pattern.product, rows, matrix, *bias)

        is_small = np.arange(int(pattern.x.shape[-1])) % _MIN_BLOCK_SIZE > 0
        x = self._value(pattern.x, np.where(is_small, 2.0**-9, 1))
        codes = (is_small if pattern.is_transposed else is_small[:, None]).astype(np.int8)
        numbers: list[Array | int] = [codes, 1, 0]
        tensors = [self._value(*pair) for pair in zip(pattern.tensors, numbers, strict=False)]
        bias = [self._value(pattern.bias, 0)] if pattern.bias else []
        results = [multiply(x, tensors, *bias)]
        if pattern.addend:
            results[0] = tape.op("Add", [results[0], self._value(pattern.addend, 0)])
        if any(tensor.is_shared or tensor.has_twin for tensor in pattern.tensors):
            others = []
            for own, tensor, number in zip(tensors, pattern.tensors, numbers, strict=False):
                content = number if tensor.has_twin else number + 1
                others.append(own if tensor.is_shared else self._value(tensor, content))
            results.append(multiply(self._value(pattern.x, 1), others))
        return results

    def model(self) -> bytes:
        tape = ir.tape.Tape()
        results = self._record(tape)
        imports = {"": self._pattern.opset, ops.MICROSOFT: 1}
        graph = ir.Graph(
            self._inputs,
            results,
            nodes=tape.nodes,
            initializers=self._stored,
            opset_imports=imports,
        )
        model = ir.Model(graph, ir_version=library.SAFE_IR_VERSION)
        return bytes(ir.to_proto(model).SerializeToString())
