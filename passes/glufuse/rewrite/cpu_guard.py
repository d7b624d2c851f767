"""Ties a model in ONNX Runtime's blocked layout to the class of CPU that it was laid out for.

On a CPU of another vector width such a model would run and be silently wrong.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from glufuse import ops
from glufuse.body import Body
from glufuse.graphs import Names

METADATA_KEY = "glufuse.cpu_class"


def describe(block: int) -> str:
    family = {8: "x86-64 without AVX-512", 16: "x86-64 with AVX-512"}.get(block)
    return f"channel blocks of {block}" + (f" ({family})" if family else "")


def add_guard(model: ir.Model, block: int) -> None:
    """Four channels are padded to one block, and reshaping that to [block] fails on another class.

    The sum of those zeros is added to the smallest of the convolutions' parameters, which keeps
    the guard from being pruned.
    """
    parameters = [
        (node.graph is not model.graph, value.const_value.size, node, index)
        for node in model.graph.all_nodes()
        if (node.domain, node.op_type) == (ops.BLOCKED_LAYOUT, "Conv")
        for index, value in enumerate(node.inputs)
        if value and value.const_value is not None
    ]
    *_, convolution, index = min(parameters, key=lambda parameter: parameter[:2])
    op = Body(model.opset_imports[""])
    zeros = op.Constant(value=ir.tensor(np.zeros((1, 4, 1, 1), np.float32)))
    flat = op.Reshape(op.ReorderInput(zeros, domain=ops.BLOCKED_LAYOUT), op.integers([block]))
    weight = op.Add(convolution.inputs[index], op.ReduceSum(flat, keepdims=0))
    names = Names(model)
    for node in op.nodes:
        node.name = names.fresh(f"glufuse: this model needs a CPU with {describe(block)}")
        node.outputs[0].name = names.fresh("glufuse.cpu_guard")
    assert convolution.graph is not None
    convolution.graph.insert_before(convolution, op.nodes)
    convolution.replace_input_with(index, weight)
    model.metadata_props[METADATA_KEY] = describe(block)
