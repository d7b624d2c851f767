"""Activations and GLUs by themselves."""

from __future__ import annotations

from functools import partial

from attention_models import Case

from sweep_models.builder import Builder, Groups

ACTIVATIONS = {
    "Swish": "s = Sigmoid(a) t = Mul(a, s)",
    "GELU": "t = Gelu(a)",
    "tanh GELU": 't = Gelu<approximate="tanh">(a)',
    "ReLU": "t = Relu(a)",
}


def swish(rows: int, width: int, *_: int) -> Case:
    builder = Builder()
    builder.input("a", builder.floats(rows, width))
    return builder.finish(ACTIVATIONS["Swish"], "t")


def glu(activation: str, dtype: str, rows: int, width: int, *_: int) -> Case:
    builder = Builder()
    for name in "ab":
        builder.input(name, builder.floats(rows, width).astype(dtype))
    return builder.finish(f"{ACTIVATIONS[activation]} y = Mul(t, b)", "y")


def packed_glu(activation: str, rows: int, width: int, *_: int) -> Case:
    builder = Builder()
    builder.input("x", builder.floats(rows, width + width % 2))
    split = "a, b = Split<axis=1, num_outputs=2>(x)"
    return builder.finish(f"{split} {ACTIVATIONS[activation]} y = Mul(t, b)", "y")


GROUPS: Groups = {
    "Swish and GLUs": {
        "Swish": swish,
        **{f"GLU, {name}": partial(glu, name, "float32") for name in ACTIVATIONS},
        "GLU, Swish, float16": partial(glu, "Swish", "float16"),
        **{f"Packed GLU, {name}": partial(packed_glu, name) for name in ("Swish", "ReLU")},
    },
}
