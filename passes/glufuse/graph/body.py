"""Recording standard ops: a fused op's function, and the few nodes that go beside a fused node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from glufuse.graph import ops
from glufuse.graph.shapes.known import Array

# From these opsets on, an op takes its axes or sizes as an input.
_AXES_AS_INPUT = {"ReduceMax": 18, "ReduceMean": 18, "ReduceMin": 18}
_AXES_AS_INPUT |= {"Split": 13, "Squeeze": 13, "Unsqueeze": 13}
FIRST_OPSET_WITH_ALLOWZERO = 14


class Reference(NamedTuple):
    """Refers, inside a function's body, to an attribute of the node that calls the function."""

    name: str
    type: ir.AttributeType = ir.AttributeType.INT


def float_reference(name: str) -> Reference:
    return Reference(name, ir.AttributeType.FLOAT)


def number(value: float) -> Array:
    """Returns a float attribute as a tensor. A function body at opset 11 can read no other kind."""
    return np.array(value, np.float32)


class Body(ir.tape.Tape):
    """Records nodes. For example, `body.Mul(a, b)` adds a Mul node and returns its output."""

    def __init__(self, opset: int) -> None:
        super().__init__()
        self.opset = opset

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        def add(*inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
            return self.op(op_type, inputs, self.resolve(attributes), domain=domain)

        return add

    def contrib(
        self, op_type: str, inputs: Sequence[ir.Value | None], outputs: int, **attributes: Any
    ) -> Sequence[ir.Value]:
        """Records one of ONNX Runtime's own ops, without the absent inputs at the end."""
        given = list(inputs)
        while given[-1] is None:
            given.pop()
        stated = self.resolve(attributes)
        return self.op_multi_out(op_type, given, stated, num_outputs=outputs, domain=ops.MICROSOFT)

    @staticmethod
    def resolve(attributes: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: ir.RefAttr(name, *value) if isinstance(value, Reference) else value
            for name, value in attributes.items()
        }

    def parameter(self, name: str) -> ir.Value:
        """Returns the calling node's tensor attribute of this name, as a constant."""
        return self.Constant(value=Reference(name, ir.AttributeType.TENSOR))

    def number(self, value: float) -> ir.Value:
        return self.Constant(value=ir.tensor(number(value)))

    def integers(self, values: int | Sequence[int]) -> ir.Value:
        return self.Constant(value=ir.tensor(np.array(values, np.int64)))

    def entry(self, vector: ir.Value, index: int) -> ir.Value:
        """Returns one element of a vector, as a vector of length 1."""
        return self.Gather(vector, self.integers([index]))

    def along(self, op_type: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
        """Records an op whose axes are an attribute or an input, depending on the opset."""
        if self.opset < _AXES_AS_INPUT[op_type]:
            return self.op(op_type, [x], {"axes": list(axes)})
        return self.op(op_type, [x, self.integers(axes)])

    def split(self, x: ir.Value, widths: Sequence[int]) -> Sequence[ir.Value]:
        """Records a Split along the last axis."""
        inputs, attributes = [x], dict[str, Any](axis=-1)
        if self.opset < _AXES_AS_INPUT["Split"]:
            attributes["split"] = list(widths)
        else:
            inputs.append(self.integers(widths))
        return self.op_multi_out("Split", inputs, attributes, num_outputs=len(widths))

    def reshape_to(self, x: ir.Value, shape: ir.Value) -> ir.Value:
        """Records a Reshape in which a zero means an empty axis, if the opset has `allowzero`."""
        zeros = {"allowzero": 1} if self.opset >= FIRST_OPSET_WITH_ALLOWZERO else {}
        return self.Reshape(x, shape, **zeros)

    def widen(self, x: ir.Value) -> ir.Value:
        return self.Cast(x, to=int(ops.FLOAT32))

    def widen_weights(self, weights: ir.Value, stored: ir.DataType | None) -> ir.Value:
        """Casts 16-bit weights to the model's own type, which `restore` keeps, then to float32."""
        if stored == ops.FLOAT32:
            return weights
        return self.widen(self.Cast(weights, to=Reference("weight_type")))

    def narrow(self, x: ir.Value) -> ir.Value:
        """Casts a result to the calling node's type `T`, and adds an Identity.

        A function must not end in a Cast. If the model casts the result back, ONNX Runtime drops
        both Casts and gives a subgraph the body's own name for the value, which a call inside that
        subgraph also uses.
        """
        return self.Identity(self.Cast(x, to=Reference("T")))

    def normalize(self, x: ir.Value, weights: ir.Value, epsilon: ir.Value) -> ir.Value:
        """Records an RMS normalization, in the spelling that ONNX Runtime fuses."""
        mean = self.along("ReduceMean", self.Pow(x, self.number(2)), [-1])
        return self.Mul(self.Div(x, self.Sqrt(self.Add(mean, epsilon))), weights)

    def normalize_layer(
        self, x: ir.Value, weights: ir.Value, bias: ir.Value | None, epsilon: ir.Value
    ) -> ir.Value:
        """Records a layer normalization, in the spelling that ONNX Runtime fuses."""
        centered = self.Sub(x, self.along("ReduceMean", x, [-1]))
        scaled = self.normalize(centered, weights, epsilon)
        return scaled if bias is None else self.Add(scaled, bias)
