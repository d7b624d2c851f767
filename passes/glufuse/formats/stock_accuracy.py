"""The accuracy at which the installed ONNX Runtime multiplies by dequantized weights.

It turns some such products into MatMulNBits, which rounds their rows to 8 bits. Which ones depends
on its version, so we ask it, with a small copy of the nodes. In doubt the answer is float32.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from glufuse import ops
from glufuse.facts import Facts, optional
from glufuse.graphs import op_name
from glufuse.runtime import library
from glufuse.shapes.constants import stored_tensor
from glufuse.shapes.known import Array

_WIDTH = 32
_LEAST_BLOCK, _MOST_BLOCK = 16, 1024


class _Form(NamedTuple):
    opset: int
    domain: str  # of the DequantizeLinear
    codes: ir.DataType
    floats: ir.DataType
    block_size: int
    has_one_scale: bool
    has_zero_points: bool
    op_type: str
    attributes: tuple[tuple[str, int | float], ...]
    rows: tuple[int | str, ...]
    addend: int | None  # the rank of Gemm's third input, or of what an Add adds to the product


def level(facts: Facts, dequantizer: ir.Node, product: ir.Node) -> int:
    form = _form_of(facts, dequantizer, product)
    return ops.INTEGER_ACCURACY_LEVEL if form and _rounds_rows(form) else 0


def _form_of(facts: Facts, dequantizer: ir.Node, product: ir.Node) -> _Form | None:
    x, matrix = product.inputs[0], dequantizer.outputs[0]
    if x is None or op_name(product) not in ("MatMul", "Gemm") or product.inputs[1] is not matrix:
        return None
    if facts.sole_reader(matrix) is None or product.attributes.get_int("transB"):
        return None
    tensors = []
    for value in filter(None, dequantizer.inputs):
        tensor = stored_tensor(value)
        if tensor is None or len(facts.readers(value)) > 1 or value.graph is not product.graph:
            return None
        tensors.append(tensor)
    addend = optional(product, 2)
    if (reader := facts.sole_reader(product.outputs[0])) and op_name(reader) == "Add":
        addend = addend or next((v for v in reader.inputs if v is not product.outputs[0]), None)
    width = tensors[0].shape[1]
    is_vector = addend and facts.is_constant(addend) and facts.shape(addend) == (width,)
    sizes = facts.shape(x) or (None, None)
    return _Form(
        library.loadable_opset(facts.opsets[""]),
        dequantizer.domain,
        tensors[0].dtype,
        tensors[1].dtype,
        dequantizer.attributes.get_int("block_size", 0),
        tensors[1].size == 1,
        len(tensors) > 2,
        product.op_type,
        tuple((name, attribute.value) for name, attribute in product.attributes.items()),
        tuple(f"rows{axis}" if size is None else 2 for axis, size in enumerate(sizes[:-1][-3:])),
        None if addend is None else 1 if is_vector else 2,
    )


@functools.cache
def _rounds_rows(form: _Form) -> bool:
    """Only each row's small values meet weights, and rounding to 8 bits would make them zero."""
    if form.block_size > _MOST_BLOCK:
        return False
    depth = 4 * max(form.block_size, _LEAST_BLOCK)
    is_small = np.arange(depth) % _LEAST_BLOCK > 0
    rows = [2] * len(form.rows)
    feeds = {"x": np.broadcast_to(np.where(is_small, 2.0**-9, 1), [*rows, depth])}
    if form.addend == 2:
        feeds["addend"] = np.zeros([*rows, _WIDTH])
    feeds = {name: array.astype(form.floats.numpy()) for name, array in feeds.items()}
    model = _model(form, np.repeat(is_small[:, None], _WIDTH, axis=1))
    try:
        session = library.open_session(model, library.session_options(plugin=False, threads=1))
        return not library.run(session, feeds)[0].any()
    except Exception:  # ONNX Runtime's errors share no base class
        return False


def _model(form: _Form, codes: Array) -> bytes:
    def stored(name: str, array: Array, dtype: ir.DataType) -> ir.Value:
        tensor = ir.tensor(array.astype(np.int8).astype(dtype.numpy()), name=name)
        return tape.initializer(tensor, name)

    tape, depth = ir.tape.Tape(), len(codes)
    shape = [] if form.has_one_scale else [_WIDTH]
    attributes = {"axis": 1}
    if form.block_size:
        shape = [depth // form.block_size, _WIDTH]
        attributes = {"axis": 0, "block_size": form.block_size}
    tensors = [stored("codes", codes, form.codes), stored("scales", np.ones(shape), form.floats)]
    if form.has_zero_points:
        tensors.append(stored("zero_points", np.zeros(shape), form.codes))
    inputs = [ir.val("x", form.floats, [*form.rows, depth])]
    if form.addend == 2:
        inputs.append(ir.val("addend", form.floats, [*form.rows, _WIDTH]))
    addends = [stored("bias", np.zeros(_WIDTH), form.floats)] if form.addend == 1 else inputs[1:]
    factors = [inputs[0], tape.op("DequantizeLinear", tensors, attributes, domain=form.domain)]
    if form.op_type == "Gemm":
        result = tape.op("Gemm", [*factors, *addends], dict(form.attributes))
    else:
        result = tape.op("MatMul", factors)
        result = tape.op("Add", [result, *addends]) if addends else result
    graph = ir.Graph(
        inputs,
        [result],
        nodes=tape.nodes,
        initializers=tape.initializers,
        opset_imports={"": form.opset, ops.MICROSOFT: 1},
    )
    model = ir.Model(graph, ir_version=library.SAFE_IR_VERSION)
    return bytes(ir.to_proto(model).SerializeToString())
