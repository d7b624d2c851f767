"""Projections, MLPs and embeddings, in each way to store their weights."""

from __future__ import annotations

from functools import partial

from attention_models import Case

from sweep_models.activation import ACTIVATIONS
from sweep_models.builder import Builder, Groups

# These activations have no GLU, so they are fused only into the product before them.
EPILOGUES = {
    "Sigmoid": "t = Sigmoid(a)",
    "Clip": "low = Constant<value_float=0.0>() high = Constant<value_float=6.0>()"
    " t = Clip(a, low, high)",
    "HardSwish": "t = HardSwish(a)",
}


def linear(storage: str, rows: int, k: int, n: int, _: int) -> Case:
    builder = Builder(storage)
    builder.input("x", builder.floats(rows, k))
    return builder.finish(builder.project("x", "y", k, n), "y")


def linear_with_epilogues(rows: int, k: int, n: int, _: int) -> Case:
    builder = Builder()
    builder.input("x", builder.floats(rows, k))
    builder.input("r", builder.floats(rows, n))
    product = builder.project("x", "a", k, n, biased=True)
    return builder.finish(f"{product} {ACTIVATIONS['ReLU']} y = Add(t, r)", "y")


def linear_with_activation(activation: str, rows: int, k: int, n: int, _: int) -> Case:
    builder = Builder()
    builder.input("x", builder.floats(rows, k))
    return builder.finish(builder.project("x", "a", k, n, biased=True) + EPILOGUES[activation], "t")


def normalized_group(rows: int, k: int, n: int, other: int) -> Case:
    builder = Builder("16-bit")
    builder.input("x", builder.floats(rows, k))
    builder.constants["gain"] = builder.floats(k)
    body = "n = SimplifiedLayerNormalization(x, gain)"
    for name, size in zip("qkv", (n, min(other, n), min(other, n)), strict=True):
        body += builder.project("n", name, k, size)
    return builder.finish(body, *"qkv")


def between_layer_norms(storage: str, rows: int, k: int, n: int, _: int) -> Case:
    builder = Builder(storage)
    builder.input("x", builder.floats(rows, k))
    builder.input("r", builder.floats(rows, n))
    builder.constants |= {name: builder.floats(k) for name in ("gain", "shift")}
    builder.constants |= {name: builder.floats(n) for name in ("last_gain", "last_shift")}
    body = "n = LayerNormalization(x, gain, shift)" + builder.project("n", "a", k, n, biased=True)
    return builder.finish(
        body + "s = Add(a, r) y = LayerNormalization(s, last_gain, last_shift)", "y"
    )


def mlp(activation: str, storage: str, rows: int, k: int, hidden: int, n: int) -> Case:
    builder = Builder(storage)
    builder.input("x", builder.floats(rows, k))
    up = builder.project("x", "a", k, hidden)
    return builder.finish(up + ACTIVATIONS[activation] + builder.project("t", "y", hidden, n), "y")


def gated_mlp(storage: str, rows: int, k: int, hidden: int, n: int) -> Case:
    builder = Builder(storage)
    builder.input("x", builder.floats(rows, k))
    body = builder.project("x", "a", k, hidden) + builder.project("x", "b", k, hidden)
    body += f"{ACTIVATIONS['Swish']} h = Mul(t, b)" + builder.project("h", "y", hidden, n)
    return builder.finish(body, "y")


def embedding(is_tied: bool, rows: int, depth: int, count: int, _: int) -> Case:
    builder = Builder("16-bit")
    builder.input("i", builder.random.integers(0, count, rows))
    builder.constants["table"] = builder.matrix(depth, count).T.copy()
    if is_tied:
        return builder.finish("x = Gather(table, i) w = Transpose(table) y = MatMul(x, w)", "y")
    return builder.finish("y = Gather(table, i)", "y")


FLOAT_STORAGES = ["float32", "16-bit"]
# "In float" means accuracy level 0. The other MatMulNBits nodes have level 4.
QUANTIZED_STORAGES = ["4-bit", "8-bit", "4-bit in float", "8-bit in float"]
QUANTIZED_STORAGES += ["8-bit, zero points", "4-bit, blocks of 16", "4-bit, float zero points"]
QUANTIZED_STORAGES += ["DequantizeLinear", "DequantizeLinear, transposed"]
QUANTIZED_STORAGES += ["DequantizeLinear, one scale", "DequantizeLinear, then a Transpose"]


GROUPS: Groups = {
    "Float projections": {
        **{f"Linear, {storage}": partial(linear, storage) for storage in FLOAT_STORAGES},
        "Linear with bias, ReLU and residual": linear_with_epilogues,
        **{f"Linear with bias and {x}": partial(linear_with_activation, x) for x in EPILOGUES},
        "Linear, three after a normalization": normalized_group,
        "Linear between layer normalizations": partial(between_layer_norms, "float32"),
    },
    "Float MLPs": {
        "MLP, ReLU, float32": partial(mlp, "ReLU", "float32"),
        "MLP, GELU, 16-bit": partial(mlp, "GELU", "16-bit"),
        **{f"Gated MLP, {storage}": partial(gated_mlp, storage) for storage in FLOAT_STORAGES},
    },
    "Quantized projections and MLPs": {
        **{f"Linear, {storage}": partial(linear, storage) for storage in QUANTIZED_STORAGES},
        **{f"Gated MLP, {storage}": partial(gated_mlp, storage) for storage in ("4-bit", "8-bit")},
    },
    "Projections and MLPs in int16": {
        "Linear, int16": partial(linear, "int16"),
        "MLP, GELU, int16": partial(mlp, "GELU", "int16"),
        "Gated MLP, int16": partial(gated_mlp, "int16"),
    },
    "Embeddings": {
        "Embedding": partial(embedding, False),
        "Embedding, tied to a head": partial(embedding, True),
    },
}
