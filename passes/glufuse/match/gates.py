"""The rules that recognise an activation among the factors of a product."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from glufuse import ops
from glufuse.facts import Facts, operands, optional
from glufuse.graphs import op_name
from glufuse.match.algebra import Algebra, Polynomial, Term, scaled
from glufuse.refusals import Code, Refused
from glufuse.shapes.constants import stored_tensor


@dataclass(frozen=True)
class Activation:
    """`factors` multiply to scale * gate(x_scale * x + bias)."""

    gate: ops.Gate
    x: ir.Value
    parameters: Mapping[str, float] = field(default_factory=dict)
    bias: ir.Value | None = None
    scale: float = 1.0
    factors: tuple[Term, ...] = ()
    x_scale: float = 1.0


def _swish(default_alpha: float) -> Callable[[Facts, ir.Node], Activation]:
    def rule(facts: Facts, node: ir.Node) -> Activation:
        alpha = node.attributes.get_float("alpha", default_alpha)
        return Activation(ops.SWIGLU, operands(node, 1)[0], {"alpha": alpha})

    return rule


def _gelu(facts: Facts, node: ir.Node) -> Activation | None:
    form = node.attributes.get_string("approximate", "none")
    gate = {"none": ops.GEGLU, "tanh": ops.TANH_GEGLU}.get(form)
    return Activation(gate, operands(node, 1)[0]) if gate else None


def _plain(gate: ops.Gate) -> Callable[[Facts, ir.Node], Activation]:
    return lambda facts, node: Activation(gate, operands(node, 1)[0], bias=optional(node, 1))


def _relu_as_limit(facts: Facts, node: ir.Node) -> Activation | None:
    x, low, high = clamp(facts, node.outputs[0])
    return Activation(ops.REGLU, x) if low == 0 and high >= ops.FLOAT32_MAX else None


def _scaled_silu(facts: Facts, node: ir.Node) -> Activation | None:
    given = optional(node, 1)
    scale = facts.scalar(given) if given else node.attributes.get_float("alpha", 1.0)
    if scale is None or not math.isfinite(scale):
        return None
    return Activation(ops.SWIGLU, operands(node, 1)[0], {"alpha": 1.0}, x_scale=scale)


def _microsoft_swiglu(facts: Facts, node: ir.Node) -> Activation | None:
    """Its rounding of the activation is one that we leave out, like any other."""
    gate = operands(node, 1)[0]
    parameters = {"alpha": node.attributes.get_float("activation_alpha", 1.0)}
    limit, offset = (node.attributes.get_float(name, 0.0) for name in ("limit", "activation_beta"))
    if limit <= 0 and offset == 0:
        return Activation(ops.SWIGLU, gate, parameters)
    limit = math.inf if limit <= 0 else limit
    parameters |= {
        "gate_max": limit,
        "value_min": -limit,
        "value_max": limit,
        "value_offset": offset,
    }
    return Activation(ops.CLAMPED_SWIGLU, gate, parameters)


# Ops that are a whole activation.
ACTIVATION_OPS: dict[str, Callable[[Facts, ir.Node], Activation | None]] = {
    "Swish": _swish(1.0),
    "com.microsoft.QuickGelu": _swish(1.702),
    "com.microsoft.ScaledSiLU": _scaled_silu,
    "Gelu": _gelu,
    "com.microsoft.Gelu": _plain(ops.GEGLU),
    "com.microsoft.BiasGelu": _plain(ops.GEGLU),
    "com.microsoft.FastGelu": _plain(ops.TANH_GEGLU),
    "Relu": _plain(ops.REGLU),
    "Max": _relu_as_limit,
    "Clip": _relu_as_limit,
}
# Ops that are a whole GLU, with the value as their second input or in their first.
GLU_OPS: dict[str, Callable[[Facts, ir.Node], Activation | None]] = {
    "SwiGLU": _swish(1.0),
    "GeGLU": _gelu,
    "com.microsoft.SwiGLU": _microsoft_swiglu,
}


def clamp(facts: Facts, value: ir.Value) -> tuple[ir.Value, float, float]:
    """Read a value as min(max(x, low), high). One that is no Clip, Min or Max is its own x.

    A Clip that lacks a limit stops at its type's largest number, given here as float32's.
    """
    node, unclamped = value.producer(), (value, -math.inf, math.inf)
    if node is not None and op_name(node) == "Clip":
        limits = (optional(node, 1), -ops.FLOAT32_MAX), (optional(node, 2), ops.FLOAT32_MAX)
        low, high = (facts.scalar(limit) if limit else default for limit, default in limits)
        known = low is not None and high is not None and low <= high
        return (operands(node, 1)[0], low or 0.0, high or 0.0) if known else unclamped
    if node is not None and op_name(node) in ("Max", "Min") and len(node.inputs) == 2:
        a, b = operands(node, 2)
        for x, other in ((a, b), (b, a)):
            if (limit := facts.scalar(other)) is not None and not math.isnan(limit):
                return (x, limit, math.inf) if node.op_type == "Max" else (x, -math.inf, limit)
    return unclamped


@dataclass(frozen=True)
class Curve:
    """A factor that equals scale * f(slope * argument), where f is the sigmoid or else Phi."""

    node: ir.Node
    scale: float
    slope: float
    is_sigmoid: bool = True


def read_curve(algebra: Algebra, factor: Term) -> Curve | None:
    node = algebra.producer(factor.value)
    if node and op_name(node) == "Sigmoid" and not factor.inverted:
        return Curve(node, 1, 1)
    offset, node = algebra.offset_curve(factor.value) or (0, None)
    if node is None or offset == 0:
        return None
    # 1 / (1 + exp(u)) = sigmoid(-u)
    if op_name(node) == "Exp" and factor.inverted:
        return Curve(node, 1 / offset, -1)
    # 1 + tanh(u) = 2 sigmoid(2u)
    if op_name(node) == "Tanh" and not factor.inverted:
        return Curve(node, 2 * offset, 2)
    # 1 + erf(u) = 2 Phi(sqrt(2) u)
    if op_name(node) == "Erf" and not factor.inverted:
        return Curve(node, 2 * offset, math.sqrt(2), is_sigmoid=False)
    return None


def _classify(algebra: Algebra, curve: Curve, p: Polynomial) -> tuple[ops.Gate, dict[str, float]]:
    """Which activation x * f(p(x)) is."""
    # Swish = x sigmoid(alpha x)
    if curve.is_sigmoid and p.keys() == {1}:
        return ops.SWIGLU, {"alpha": p[1]}
    # GELU = x Phi(x)
    if not curve.is_sigmoid and p.keys() == {1} and algebra.close(p[1], 1):
        return ops.GEGLU, {}
    # tanh GELU = x sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3))
    is_cubic = curve.is_sigmoid and p.keys() == {1, 3}
    if is_cubic and algebra.close(p[1], 2 * ops.GELU_SCALE):
        if algebra.close(p[3] / p[1], ops.GELU_CUBIC):
            return ops.TANH_GEGLU, {}
        raise Refused(
            Code.NEAR_MISS,
            f"its cubic coefficient is {p[3] / p[1]:.7g}, not GELU's {ops.GELU_CUBIC}",
        )
    raise Refused(
        Code.NEAR_MISS, f"the constants inside its {curve.node.op_type} are not Swish's or GELU's"
    )


def _why_no_polynomial(algebra: Algebra, curve: Curve, x: ir.Value) -> Refused | None:
    """The reason, if the curve's argument comes from x and stored tensors alone."""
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


def find_activation(algebra: Algebra, factor: Term, factors: list[Term]) -> Activation | None:
    """The activation that `factor` is, alone or with another of the product's factors."""
    node = algebra.producer(factor.value)
    if node and (rule := ACTIVATION_OPS.get(op_name(node))):
        whole = None if factor.inverted else rule(algebra.facts, node)
        return whole and dataclasses.replace(whole, factors=(factor,))
    curve = read_curve(algebra, factor)
    if curve is None:
        return None
    near = None
    for other in factors:
        if other is factor or other.inverted:
            continue
        x = algebra.source(other.value)
        polynomial = algebra.polynomial(operands(curve.node, 1)[0], x)
        try:
            if polynomial is not None:
                gate, parameters = _classify(algebra, curve, scaled(polynomial, curve.slope))
                return Activation(gate, x, parameters, None, curve.scale, (factor, other))
            near = near or _why_no_polynomial(algebra, curve, x)
        except Refused as refusal:
            near = refusal
    if near:
        raise near
    return None
