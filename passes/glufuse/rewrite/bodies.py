"""Each op as a function of standard ops: what runs without the plugin, and what `restore` inlines.

ONNX Runtime 1.20 to 1.24 silently runs one overload's body for all of them, so a name has one
body, written at the model's opset, that takes its types and numbers as attributes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from glufuse import ops
from glufuse.match.sites import Site, number


class Body:
    """Records nodes: `body.Mul(a, b)` adds one and returns its output."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        def add(*inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
            node = ir.node(op_type, inputs, domain=domain)
            for name, value in attributes.items():
                is_reference = isinstance(value, _Reference)
                node.attributes.add(
                    ir.RefAttr(name, value.name, value.type)
                    if is_reference
                    else ir.convenience.convert_attribute(name, value)
                )
            self.nodes.append(node)
            return node.outputs[0]

        return add

    def parameter(self, name: str) -> ir.Value:
        return self.Constant(value=_Reference(name, ir.AttributeType.TENSOR))

    def number(self, value: float) -> ir.Value:
        return self.Constant(value=ir.tensor(number(value)))

    def integers(self, values: int | Sequence[int]) -> ir.Value:
        return self.Constant(value=ir.tensor(np.array(values, np.int64)))

    def entry(self, vector: ir.Value, index: int) -> ir.Value:
        """One element, as a vector."""
        return self.Gather(vector, self.integers([index]))

    def widen(self, x: ir.Value) -> ir.Value:
        return self.Cast(x, to=int(ops.FLOAT32))

    def widen_weights(self, stored: ir.Value) -> ir.Value:
        """By way of the model's own type, which is the one that `restore` keeps."""
        return self.widen(self.Cast(stored, to=_Reference("weight_type")))

    def narrow(self, x: ir.Value) -> ir.Value:
        return self.Cast(x, to=_Reference("T"))

    def first(self, x: ir.Value, count: ir.Value, axis: int) -> ir.Value:
        return self.Slice(x, self.integers([0]), count, self.integers([axis]))


class _Reference:
    def __init__(self, name: str, type: ir.AttributeType = ir.AttributeType.INT) -> None:
        self.name, self.type = name, type


Inputs = Mapping[str, ir.Value]


def _swish(op: Body, site: Site, inputs: Inputs) -> ir.Value:
    return op.narrow(ops.swish(op, op.widen(inputs["x"])))


def _glu(op: Body, site: Site, inputs: Inputs) -> ir.Value:
    def half(name: str) -> ir.Value:
        bounds = op.parameter(f"{name}_slice")
        return op.Slice(inputs["x"], *(op.entry(bounds, index) for index in range(4)))

    assert site.gate is not None
    gate, value = (op.widen(half(n) if site.halves else inputs[n]) for n in ("gate", "value"))
    return op.narrow(site.gate.formula(op, gate, value))


def _cumsum(op: Body, site: Site, inputs: Inputs) -> ir.Value:
    flags = {name: _Reference(name) for name in ("exclusive", "reverse")}
    return op.narrow(op.CumSum(op.widen(inputs["x"]), op.parameter("axis"), **flags))


def _xor_sum(op: Body, site: Site, inputs: Inputs) -> ir.Value:
    saturates = "sum_type" in site.attributes
    sum_type = _Reference("sum_type" if saturates else "T")
    wide = op.Cast(op.BitwiseXor(inputs["a"], inputs["b"]), to=sum_type)
    total = op.ReduceSum(wide, keepdims=_Reference("keepdims"))
    if not saturates:
        return total
    limits = (op.Cast(op.integers(limit), to=sum_type) for limit in (-(2**15), 2**15 - 1))
    return op.narrow(op.Clip(total, *limits))


def _mlp(op: Body, site: Site, inputs: Inputs) -> ir.Value:
    sizes = op.parameter("sizes")

    def project(x: ir.Value, name: str, half: int | None) -> ir.Value:
        role, step = ("down", 1) if half is None else ("gate_value", 0)
        depth, width = op.entry(sizes, step), op.entry(sizes, step + 1)

        def stored(part: str) -> ir.Value:
            tensor = inputs[f"{role}_{part}"]
            return tensor if half is None else op.Gather(tensor, op.integers(half), axis=1)

        if f"{role}_scales" in inputs:
            product = _four_bit_product(op, x, stored, width, step, f"{role}_zero_points" in inputs)
        else:
            rows = op.Flatten(op.Transpose(stored("weights"), perm=[1, 0, 2]), axis=1)
            product = op.MatMul(x, op.widen_weights(op.first(op.first(rows, depth, 0), width, 1)))
        bias = op.first(op.Reshape(stored("biases"), op.integers([-1])), width, 0)
        return op.Add(op.Mul(product, op.parameter(f"{name}_scale")), bias)

    assert site.gate is not None
    x = op.widen(inputs["x"])
    gate, value = project(x, "gate", 0), project(x, "value", 1)
    return op.narrow(project(site.gate.formula(op, gate, value), "output", None))


def _four_bit_product(
    op: Body,
    x: ir.Value,
    stored: Callable[[str], ir.Value],
    width: ir.Value,
    step: int,
    has_zero_points: bool,
) -> ir.Value:
    def by_column(panels: ir.Value, *element: int) -> ir.Value:
        columns = op.Flatten(op.Transpose(panels, perm=[0, 2, 1, *element]), axis=2)
        return op.first(columns, width, 0)

    # In float32: ONNX Runtime 1.20 gives NaN for float16 scales that are not constants.
    scales = op.widen(by_column(stored("scales")))
    shape = op.Concat(op.Shape(scales), op.integers([-1]), axis=0)
    weights = op.Reshape(by_column(stored("weights"), 3), shape)
    zero_points = [by_column(stored("zero_points"))] if has_zero_points else []
    depth_name, width_name = ("input_size", "hidden_size", "output_size")[step : step + 2]
    return op.MatMulNBits(
        x,
        weights,
        scales,
        *zero_points,
        domain=ops.MICROSOFT,
        K=_Reference(depth_name),
        N=_Reference(width_name),
        bits=4,
        block_size=_Reference("block_size"),
        accuracy_level=_Reference("accuracy_level"),
    )


_BUILDERS = {"Swish": _swish, "MLP": _mlp, "CumSum": _cumsum, "ReduceXorSum": _xor_sum}


def make_function(
    name: str,
    site: Site,
    weights: Sequence[str],
    attributes: Sequence[str],
    opsets: Mapping[str, int],
) -> ir.Function:
    """The function for the op that `site` becomes. Any site of that name gives the same one."""
    pair = ("a", "b") if site.kind == "ReduceXorSum" else ("gate", "value")
    names = [*(pair if len(site.inputs) == 2 else ("x",)), *weights]
    inputs = {input_name: ir.Value(name=input_name) for input_name in names}
    body = Body()
    output = _BUILDERS.get(site.kind, _glu)(body, site, inputs)
    output.name = "y"
    imports = {domain: opsets[domain] for domain in sorted({node.domain for node in body.nodes})}
    graph = ir.Graph(list(inputs.values()), [output], nodes=body.nodes, opset_imports=imports)
    declared = [ir.Attr(key, ir.AttributeType.UNDEFINED, None) for key in attributes]
    return ir.Function(ops.DOMAIN, name, graph=graph, attributes=declared)
