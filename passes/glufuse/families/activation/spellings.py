"""The rules that recognise an activation among the factors of a product."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from glufuse.families.activation import table
from glufuse.graph import ops
from glufuse.graph.algebra import Algebra, Polynomial, Term, scaled
from glufuse.graph.editing import op_name
from glufuse.graph.facts import Facts, operands, optional
from glufuse.graph.patterns import clamp
from glufuse.graph.refusals import Code, Refused
from glufuse.graph.shapes.constants import stored_tensor
from glufuse.graph.stock_nodes import read_finite


@dataclass(frozen=True)
class FoundActivation:
    """`factors` multiply to scale * function(x_scale * x + bias)."""

    function: table.Activation
    x: ir.Value
    parameters: Mapping[str, float] = field(default_factory=dict)
    bias: ir.Value | None = None
    scale: float = 1.0
    factors: tuple[Term, ...] = ()
    x_scale: float = 1.0


def _swish(default_alpha: float) -> Callable[[Facts, ir.Node], FoundActivation]:
    def rule(facts: Facts, node: ir.Node) -> FoundActivation:
        alpha = node.attributes.get_float("alpha", default_alpha)
        return FoundActivation(table.SWISH, operands(node, 1)[0], {"alpha": alpha})

    return rule


def _gelu(facts: Facts, node: ir.Node) -> FoundActivation | None:
    form = node.attributes.get_string("approximate", "none")
    function = {"none": table.GELU, "tanh": table.TANH_GELU}.get(form)
    return FoundActivation(function, operands(node, 1)[0]) if function else None


def _plain(function: table.Activation) -> Callable[[Facts, ir.Node], FoundActivation]:
    return lambda facts, node: FoundActivation(
        function, operands(node, 1)[0], bias=optional(node, 1)
    )


def _relu_as_limit(facts: Facts, node: ir.Node) -> FoundActivation | None:
    x, low, high = clamp(facts, node.outputs[0])
    return FoundActivation(table.RELU, x) if low == 0 and high >= ops.FLOAT32_MAX else None


def _scaled_silu(facts: Facts, node: ir.Node) -> FoundActivation | None:
    given = optional(node, 1)
    scale = facts.scalar(given) if given else node.attributes.get_float("alpha", 1.0)
    if scale is None or not math.isfinite(scale):
        return None
    return FoundActivation(table.SWISH, operands(node, 1)[0], {"alpha": 1.0}, x_scale=scale)


def _microsoft_swiglu(facts: Facts, node: ir.Node) -> FoundActivation | None:
    """Reads ONNX Runtime's SwiGLU op.

    That op rounds the activation's result. The fused op omits this, as it does any intermediate
    rounding.
    """
    gate = operands(node, 1)[0]
    parameters = {"alpha": node.attributes.get_float("activation_alpha", 1.0)}
    limit, offset = (node.attributes.get_float(name, 0.0) for name in ("limit", "activation_beta"))
    if limit <= 0 and offset == 0:
        return FoundActivation(table.SWISH, gate, parameters)
    limit = math.inf if limit <= 0 else limit
    parameters |= {
        "gate_max": limit,
        "value_min": -limit,
        "value_max": limit,
        "value_offset": offset,
    }
    return FoundActivation(table.CLAMPED_SWISH, gate, parameters)


def _clip(facts: Facts, node: ir.Node) -> FoundActivation | None:
    x, low, high = clamp(facts, node.outputs[0])
    # A Clip with an absent limit clamps to the largest number of the type that ONNX Runtime runs it
    # in, so its result depends on that type.
    lacks_limit = ops.FLOAT32_MAX in (-low, high)
    if x is node.outputs[0] or (lacks_limit and facts.dtype(x) != ops.FLOAT32):
        return None
    return FoundActivation(table.CLIP, x, {"low": low, "high": high})


def _spelled_hard_swish(facts: Facts, node: ir.Node) -> FoundActivation | None:
    a, b = operands(node, 2)
    for x, other in ((a, b), (b, a)):
        line = other.producer()
        if line is None or op_name(line) != "HardSigmoid" or optional(line, 0) is not x:
            continue
        slope = np.float32(line.attributes.get_float("alpha", 0.2))
        if slope == np.float32(1 / 6) and line.attributes.get_float("beta", 0.5) == 0.5:
            return FoundActivation(table.HARD_SWISH, x)
    return None


def _with_attributes(
    function: table.Activation, **defaults: float
) -> Callable[[Facts, ir.Node], FoundActivation]:
    def rule(facts: Facts, node: ir.Node) -> FoundActivation:
        parameters = {name: read_finite(node, name, value) for name, value in defaults.items()}
        return FoundActivation(function, operands(node, 1)[0], parameters)

    return rule


def _prelu(facts: Facts, node: ir.Node) -> FoundActivation | None:
    """Reads a PRelu with one slope. Only a convolution takes one for each channel."""
    x, slopes = operands(node, 2)
    slope = facts.scalar(slopes)
    return None if slope is None else FoundActivation(table.LEAKY_RELU, x, {"alpha": slope})


ActivationRule = Callable[[Facts, ir.Node], FoundActivation | None]
# These ops end an activation that has no GLU, and so is fused only as part of another site.
UNGATED_OPS: dict[str, ActivationRule] = {
    "Clip": _clip,
    "HardSigmoid": _with_attributes(table.HARD_SIGMOID, alpha=0.2, beta=0.5),
    "HardSwish": _plain(table.HARD_SWISH),
    "LeakyRelu": _with_attributes(table.LEAKY_RELU, alpha=0.01),
    "Mul": _spelled_hard_swish,
    "PRelu": _prelu,
    "Sigmoid": _plain(table.SIGMOID),
}
# Each of these ops is a whole activation that can gate a GLU.
ACTIVATION_OPS: dict[str, ActivationRule] = {
    "Swish": _swish(1.0),
    "com.microsoft.QuickGelu": _swish(1.702),
    "com.microsoft.ScaledSiLU": _scaled_silu,
    "Gelu": _gelu,
    "com.microsoft.Gelu": _plain(table.GELU),
    "com.microsoft.BiasGelu": _plain(table.GELU),
    "com.microsoft.FastGelu": _plain(table.TANH_GELU),
    "Relu": _plain(table.RELU),
    "Max": _relu_as_limit,
    "Clip": _relu_as_limit,
}
# Each of these ops is a whole GLU. The value is its second input, or half of its first.
GLU_OPS: dict[str, ActivationRule] = {
    "SwiGLU": _swish(1.0),
    "GeGLU": _gelu,
    "com.microsoft.SwiGLU": _microsoft_swiglu,
}


@dataclass(frozen=True)
class SCurve:
    """A factor scale * f(slope * argument), where f is the sigmoid or the normal CDF, Phi."""

    node: ir.Node
    scale: float
    slope: float
    is_sigmoid: bool = True


def read_curve(algebra: Algebra, factor: Term) -> SCurve | None:
    node = algebra.producer(factor.value)
    if node and op_name(node) == "Sigmoid" and not factor.inverted:
        return SCurve(node, 1, 1)
    offset, node = algebra.offset_curve(factor.value) or (0, None)
    if node is None or offset == 0:
        return None
    # 1 / (1 + exp(u)) = sigmoid(-u)
    if op_name(node) == "Exp" and factor.inverted:
        return SCurve(node, 1 / offset, -1)
    # 1 + tanh(u) = 2 sigmoid(2u)
    if op_name(node) == "Tanh" and not factor.inverted:
        return SCurve(node, 2 * offset, 2)
    # 1 + erf(u) = 2 Phi(sqrt(2) u)
    if op_name(node) == "Erf" and not factor.inverted:
        return SCurve(node, 2 * offset, math.sqrt(2), is_sigmoid=False)
    return None


def _classify(
    algebra: Algebra, curve: SCurve, p: Polynomial
) -> tuple[table.Activation, dict[str, float]]:
    """Returns the activation that x * f(p(x)) is, and its parameters, or raises Refused."""
    # Swish = x sigmoid(alpha x)
    if curve.is_sigmoid and p.keys() == {1}:
        return table.SWISH, {"alpha": p[1]}
    # GELU = x Phi(x)
    if not curve.is_sigmoid and p.keys() == {1} and algebra.close(p[1], 1):
        return table.GELU, {}
    # tanh GELU = x sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3))
    is_cubic = curve.is_sigmoid and p.keys() == {1, 3}
    if is_cubic and algebra.close(p[1], 2 * table.GELU_SCALE):
        if algebra.close(p[3] / p[1], table.GELU_CUBIC):
            return table.TANH_GELU, {}
        raise Refused(
            Code.NEAR_MISS,
            f"its cubic coefficient is {p[3] / p[1]:.7g}, not GELU's {table.GELU_CUBIC}",
        )
    raise Refused(
        Code.NEAR_MISS, f"the constants inside its {curve.node.op_type} are not Swish's or GELU's"
    )


def _why_no_polynomial(algebra: Algebra, curve: SCurve, x: ir.Value) -> Refused | None:
    """Explains why the curve's argument is not a polynomial in x.

    Returns None unless the argument comes from x and stored tensors alone.
    """
    leaves = set(algebra.leaves(operands(curve.node, 1)[0], x))
    others = sorted(leaves - {x}, key=lambda leaf: leaf.name or "")
    if x not in leaves or not all(o.is_initializer() or stored_tensor(o) for o in others):
        return None
    for leaf in others:
        if leaf.is_graph_input():
            reason = f"'{leaf.name}' is an input too, so a caller can override it"
            return Refused(Code.NOT_CONSTANT, reason)
        if algebra.facts.scalar(leaf) is None:
            return Refused(Code.SHAPE, f"'{leaf.name}' is not a scalar")
    reason = f"the argument of its {curve.node.op_type} is not Swish's or GELU's"
    return Refused(Code.NEAR_MISS, reason)


def find_activation(algebra: Algebra, factor: Term, factors: list[Term]) -> FoundActivation | None:
    """Returns the activation that `factor` is, alone or times another of `factors`, or None."""
    node = algebra.producer(factor.value)
    if node and (rule := ACTIVATION_OPS.get(op_name(node))):
        whole = None if factor.inverted else rule(algebra.facts, node)
        return whole and dataclasses.replace(whole, factors=(factor,))
    curve = read_curve(algebra, factor)
    if curve is None:
        return None
    near_miss = None
    for other in factors:
        if other is factor or other.inverted:
            continue
        x = algebra.source(other.value)
        polynomial = algebra.polynomial(operands(curve.node, 1)[0], x)
        try:
            if polynomial is not None:
                function, parameters = _classify(algebra, curve, scaled(polynomial, curve.slope))
                return FoundActivation(function, x, parameters, None, curve.scale, (factor, other))
            near_miss = near_miss or _why_no_polynomial(algebra, curve, x)
        except Refused as refusal:
            near_miss = refusal
    if near_miss:
        raise near_miss
    return None
