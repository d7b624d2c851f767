"""Each activation and GLU, as ONNX text and as a float64 function."""

import math

import numpy as np
from support import models

ALPHA = 1.702
# Each text computes `h` from the gate `a` and the value `b`.
SPELLINGS = {
    "SwiGLU": "s = Sigmoid(a) t = Mul(a, s) h = Mul(t, b)",
    "ReGLU": "t = Relu(a) h = Mul(t, b)",
    "GeGLU": "t = Gelu(a) h = Mul(t, b)",
    "TanhGeGLU": 't = Gelu<approximate="tanh">(a) h = Mul(t, b)',
    "ClampedSwiGLU": "g = Min(a, high) c = Clip(b, low, high) v = Add(c, one)"
    " z = Mul(g, alpha) s = Sigmoid(z) t = Mul(g, s) h = Mul(v, t)",
}
CLAMPS = {"high": 7.0, "low": -7.0, "one": 1.0, "alpha": ALPHA}


def constants(name):
    return dict(CLAMPS) if name == "ClampedSwiGLU" else {}


def swish(x, alpha=1.0):
    with np.errstate(all="ignore"):
        return x / (1 + np.exp(-alpha * x))


def exact(name, gate, value, dtype="float32"):
    gate, value = np.asarray(gate, np.float64), np.asarray(value, np.float64)
    with np.errstate(all="ignore"):
        if name == "SwiGLU":
            return swish(gate) * value
        if name == "ReGLU":
            return np.maximum(gate, 0) * value
        if name == "GeGLU":
            return gate * np.vectorize(math.erfc, "d")(-gate / math.sqrt(2)) / 2 * value
        if name == "TanhGeGLU":
            inner = math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)
            return gate * (1 + np.tanh(inner)) / 2 * value
        alpha = float(np.asarray(ALPHA, dtype))
        return swish(np.minimum(gate, 7), alpha) * (np.clip(value, -7, 7) + 1)


def glu_model(name, dtype="float32", shape="N"):
    signature = f"(T[{shape}] a, T[{shape}] b) => (T[{shape}] h)"
    return models.parse(signature, SPELLINGS[name], constants(name), dtype=dtype)


def swish_model(dtype="float32", alpha=1.0, shape="N"):
    body = "z = Mul(a, alpha) s = Sigmoid(z) h = Mul(a, s)"
    return models.parse(f"(T[{shape}] a) => (T[{shape}] h)", body, {"alpha": alpha}, dtype=dtype)


def packed_model(name, shape, axis, layout, dtype="float32"):
    """`layout` is the start and the step of the gate, then the start of the value."""
    gate, step, value = layout
    half = shape[axis] // 2
    numbers = {"axis": [axis], "step": [step], "gate": [gate], "value": [value]}
    numbers |= {"gate_end": [gate + half * step], "value_end": [value + half * step]}
    body = "a = Slice(x, gate, gate_end, axis, step) b = Slice(x, value, value_end, axis, step) "
    signature = f"(T{list(shape)} x) => (T[{','.join('?' * len(shape))}] h)"
    return models.parse(signature, body + SPELLINGS[name], numbers | constants(name), dtype=dtype)


def layouts(half):
    return [(0, 1, half), (half, 1, 0), (0, 2, 1), (1, 2, 0)]


# The ungated activations, by their names in the table. Each has a text that computes `t` from `a`,
# and a float64 function.
ALONE = {
    "Swish": ("s = Sigmoid(a) t = Mul(a, s)", lambda a: exact("SwiGLU", a, 1)),
    "ReLU": ("t = Relu(a)", lambda a: np.maximum(a, 0)),
    "GELU": ("t = Gelu(a)", lambda a: exact("GeGLU", a, 1)),
    "TanhGELU": ('t = Gelu<approximate="tanh">(a)', lambda a: exact("TanhGeGLU", a, 1)),
    "Clip": ("t = Clip(a, low, high)", lambda a: np.clip(a, -0.5, 1.5)),
    "HardSwish": ("t = HardSwish(a)", lambda a: a * np.clip(a / 6 + 0.5, 0, 1)),
    "Sigmoid": ("t = Sigmoid(a)", lambda a: 1 / (1 + np.exp(-a))),
    "LeakyReLU": ("t = LeakyRelu<alpha=0.25>(a)", lambda a: np.where(a < 0, a / 4, a)),
    "HardSigmoid": ("t = HardSigmoid<beta=0.25>(a)", lambda a: np.clip(a / 5 + 0.25, 0, 1)),
}
LIMITS = {"low": -0.5, "high": 1.5}
