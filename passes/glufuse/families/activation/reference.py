"""Float64 rules for the ops that make up activations.

They share no code with the activation table or the matcher.
"""

from __future__ import annotations

import math

import numpy as np

from glufuse.check import estimates
from glufuse.check.estimates import Estimate
from glufuse.check.reference import Attributes
from glufuse.check.standard_ops import clip, limited, on_estimates, split_pieces
from glufuse.fusion.family import ReferenceRule


def _sigmoid(x: Estimate) -> Estimate:
    return estimates.curve(lambda u: 1 / (1 + np.exp(-u)), x)


def _tanh(x: Estimate) -> Estimate:
    return estimates.curve(np.tanh, x)


def _swish(x: Estimate, alpha: float) -> Estimate:
    return x * _sigmoid(x * alpha)


def _gelu(x: Estimate, form: str) -> Estimate:
    if form == "tanh":
        return x * 0.5 * (_tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (estimates.erf(x * math.sqrt(0.5)) + 1)


def _scaled_silu(a: Attributes, x: Estimate, scale: Estimate | None = None) -> Estimate:
    return _swish(x * (scale or a.get("alpha", 1.0)), 1)


def _microsoft_swiglu(a: Attributes, gate: Estimate, value: Estimate | None = None) -> Estimate:
    if value is None:
        gate, value = split_pieces(gate, -1, None)
    if (limit := a.get("limit", 0)) > 0:
        gate = clip(gate, None, Estimate.exact(limit))
        value = clip(value, Estimate.exact(-limit), Estimate.exact(limit))
    return _swish(gate, a.get("activation_alpha", 1.0)) * (
        value + float(a.get("activation_beta", 0))
    )


def _hard_sigmoid(a: Attributes, x: Estimate) -> Estimate:
    line = x * a.get("alpha", 0.2) + a.get("beta", 0.5)
    return Estimate(np.clip(line.value, 0, 1), line.noise)


def _leak(x: Estimate, slopes: Estimate | float) -> Estimate:
    zero = Estimate.exact(0)
    return limited(np.maximum, x, zero) + limited(np.minimum, x, zero) * slopes


def _fast_gelu(a: Attributes, x: Estimate, bias: Estimate | None = None) -> Estimate:
    return _gelu(x if bias is None else x + bias, "tanh")


_ON_ESTIMATES: dict[str, ReferenceRule] = {
    "GeGLU": lambda a, x, y: _gelu(x, a.get("approximate", "none")) * y,
    "Gelu": lambda a, x: _gelu(x, a.get("approximate", "none")),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda a, x: x * _hard_sigmoid({"alpha": 1 / 6}, x),
    "LeakyRelu": lambda a, x: _leak(x, a.get("alpha", 0.01)),
    "PRelu": lambda a, x, slopes: _leak(x, slopes),
    "Relu": lambda a, x: limited(np.maximum, x, Estimate.exact(0)),
    "Sigmoid": lambda a, x: _sigmoid(x),
    "SwiGLU": lambda a, x, y: _swish(x, a.get("alpha", 1.0)) * y,
    "Swish": lambda a, x: _swish(x, a.get("alpha", 1.0)),
    "com.microsoft.BiasGelu": lambda a, x, bias: _gelu(x + bias, "none"),
    "com.microsoft.FastGelu": _fast_gelu,
    "com.microsoft.Gelu": lambda a, x: _gelu(x, "none"),
    "com.microsoft.QuickGelu": lambda a, x: _swish(x, a.get("alpha", 1.702)),
    "com.microsoft.ScaledSiLU": _scaled_silu,
    "com.microsoft.SwiGLU": _microsoft_swiglu,
}
RULES = {name: on_estimates(rule) for name, rule in _ON_ESTIMATES.items()}
