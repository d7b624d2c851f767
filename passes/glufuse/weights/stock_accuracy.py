"""The accuracy at which the installed ONNX Runtime multiplies by dequantized weights.

It turns some such products into MatMulNBits, which rounds their rows to 8 bits. Which ones depends
on its version and on small things around them, so we ask it, with a small copy of the nodes.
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

_WIDTH, _BLOCKS, _ROWS = 32, 4, 2
_MIN_BLOCK, _MAX_BLOCK = 16, 1024
# ONNX Runtime merges equal constants of up to this size, which are then shared.
_MAX_MERGED = 8
_MAX_RANK = 4
_MAX_COPIES = 8


class _Node(NamedTuple):
    domain: str
    op_type: str
    attributes: tuple[tuple[str, Any], ...]


class _Operand(NamedTuple):
    dtype: ir.DataType
    shape: tuple[int | str, ...]  # in the copy
    is_stored: bool = True
    is_shared: bool = False
    has_twin: bool = False  # another constant of the model is equal to it


class _Form(NamedTuple):
    opset: int
    dequantizer: _Node
    tensors: tuple[_Operand, ...]
    transposes: tuple[tuple[int, ...] | None, ...]  # the `perm` of each after the dequantizer
    is_transposed: bool  # whether the codes are stored as [width, depth]
    product: _Node
    x: _Operand
    bias: _Operand | None  # of a Gemm
    addend: _Operand | None  # of an Add after the product


def level(facts: Facts, dequantizer: ir.Node, product: ir.Node) -> int:
    form = _form_of(facts, dequantizer, product)
    return ops.INTEGER_ACCURACY_LEVEL if form and _rounds_rows(form) else 0


def _form_of(facts: Facts, dequantizer: ir.Node, product: ir.Node) -> _Form | None:
    """None where ONNX Runtime has no such rewrite."""
    x, read = optional(product, 0), optional(product, 1)
    if not x or not read or op_name(product) not in ("MatMul", "Gemm"):
        return None
    path = _transposes_between(facts, dequantizer, read)
    block_size = dequantizer.attributes.get_int("block_size", 0)
    if path is None or block_size > _MAX_BLOCK:
        return None
    if any(node.graph is not product.graph for node in (dequantizer, *path)):
        return None
    orders = [node.attributes.get_ints("perm") for node in path]
    swaps = sum(order is None or order[0] == 1 for order in orders)
    is_transposed = (swaps + bool(product.attributes.get_int("transB"))) % 2 == 1
    is_read_elsewhere = any(len(facts.readers(n.outputs[0])) > 1 for n in (dequantizer, *path))
    depth, values = _BLOCKS * max(block_size, _MIN_BLOCK), list(filter(None, dequantizer.inputs))
    tensors = []
    for index, value in enumerate(map(facts.through_casts, values)):
        # On an outer graph's tensors the rewrite fails, or crashes.
        if (tensor := stored_tensor(value)) is None or value.graph is not product.graph:
            return None
        shape = tuple(tensor.shape.numpy())
        if index == 0 or block_size:
            shape = (_BLOCKS if index else depth, _WIDTH)[:: -1 if is_transposed else 1]
        elif tensor.size > 1:
            shape = (_WIDTH,)
        is_shared = is_read_elsewhere or len(facts.readers(value)) > 1
        has_twin = tensor.size <= _MAX_MERGED and facts.has_equal_constant(value)
        # The copy's larger tensor would not be merged, so there the twin is the tensor itself.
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
        shape[-1:] = [1 if size == 1 and last == _WIDTH else last for size in sizes[-1:]]
        is_stored = facts.is_constant(value) and None not in sizes
        return _Operand(tensors[1].dtype, tuple(shape), is_stored)

    rows = operand(x, depth)
    assert rows is not None
    return _Form(
        library.loadable_opset(facts.opsets[""]),
        _node(dequantizer),
        tuple(tensors),
        tuple(None if order is None else tuple(order) for order in orders),
        is_transposed,
        _node(product),
        rows._replace(is_stored=False),
        operand(optional(product, 2), _WIDTH),
        operand(_addend(facts, product.outputs[0]), _WIDTH),
    )


def _transposes_between(facts: Facts, dequantizer: ir.Node, read: ir.Value) -> list[ir.Node] | None:
    """In the graph's order. None if any other node lies between."""
    path: list[ir.Node] = []
    while (node := facts.through_casts(read).producer()) is not dequantizer:
        if node is None or op_name(node) != "Transpose" or not (source := optional(node, 0)):
            return None
        path.insert(0, node)
        read = source
    return path


def _node(node: ir.Node) -> _Node:
    numbers = ((name, a.value) for name, a in node.attributes.items())
    return _Node(
        node.domain, node.op_type, tuple(p for p in numbers if isinstance(p[1], int | float))
    )


def _addend(facts: Facts, result: ir.Value) -> ir.Value | None:
    """ONNX Runtime may first join it to the product, as a Gemm."""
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
def _rounds_rows(form: _Form) -> bool:
    """Only each row's small values meet weights, and rounding to 8 bits would make them zero."""
    copy = _Copy(form)
    try:
        session = library.open_session(
            copy.model(), library.session_options(plugin=False, threads=1)
        )
        return not library.run(session, copy.feeds)[0].any()
    except Exception:  # ONNX Runtime's errors share no base class
        return False


class _Copy:
    def __init__(self, form: _Form) -> None:
        self._form, self.feeds = form, dict[str, Array]()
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
        """The product, and another that reads its shared tensors and their twins."""
        form = self._form

        def add(node: _Node, *inputs: ir.Value) -> ir.Value:
            return tape.op(node.op_type, inputs, dict(node.attributes), domain=node.domain)

        def multiply(rows: ir.Value, tensors: list[ir.Value], *bias: ir.Value) -> ir.Value:
            matrix = add(form.dequantizer, *tensors)
            for order in form.transposes:
                matrix = tape.op("Transpose", [matrix], {} if order is None else {"perm": order})
            return add(form.product, rows, matrix, *bias)

        is_small = np.arange(int(form.x.shape[-1])) % _MIN_BLOCK > 0
        x = self._value(form.x, np.where(is_small, 2.0**-9, 1))
        codes = (is_small if form.is_transposed else is_small[:, None]).astype(np.int8)
        numbers: list[Array | int] = [codes, 1, 0]
        tensors = [self._value(*pair) for pair in zip(form.tensors, numbers, strict=False)]
        bias = [self._value(form.bias, 0)] if form.bias else []
        results = [multiply(x, tensors, *bias)]
        if form.addend:
            results[0] = tape.op("Add", [results[0], self._value(form.addend, 0)])
        if any(tensor.is_shared or tensor.has_twin for tensor in form.tensors):
            others = []
            for own, tensor, number in zip(tensors, form.tensors, numbers, strict=False):
                content = number if tensor.has_twin else number + 1
                others.append(own if tensor.is_shared else self._value(tensor, content))
            results.append(multiply(self._value(form.x, 1), others))
        return results

    def model(self) -> bytes:
        tape = ir.tape.Tape()
        results = self._record(tape)
        imports = {"": self._form.opset, ops.MICROSOFT: 1}
        graph = ir.Graph(
            self._inputs,
            results,
            nodes=tape.nodes,
            initializers=self._stored,
            opset_imports=imports,
        )
        model = ir.Model(graph, ir_version=library.SAFE_IR_VERSION)
        return bytes(ir.to_proto(model).SerializeToString())
