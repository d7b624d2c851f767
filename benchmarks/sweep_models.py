"""One site of each family, from a number of rows and three widths. The rows stay dynamic."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import attention_models
import ml_dtypes
import numpy as np
import onnx
from attention_models import Case, Sizes
from onnx import helper, numpy_helper

from glufuse.graph.shapes.known import Array

ACTIVATIONS = {
    "Swish": "s = Sigmoid(a) t = Mul(a, s)",
    "GELU": "t = Gelu(a)",
    "tanh GELU": 't = Gelu<approximate="tanh">(a)',
    "ReLU": "t = Relu(a)",
}


class Builder:
    def __init__(self, storage: str = "float32") -> None:
        self.random, self.storage = np.random.default_rng(0), storage
        self.constants: dict[str, Array] = {}
        self.feeds: dict[str, Array] = {}
        self.inputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, array: Array, *, is_static: bool = True) -> None:
        self.feeds[name] = array
        shape = ["rows", *(array.shape[1:] if is_static else ["columns"])]
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))

    def floats(self, *shape: int) -> Array:
        return self.random.standard_normal(shape, np.float32)

    def matrix(self, depth: int, width: int) -> Array:
        matrix = self.floats(depth, width) / np.float32(math.sqrt(depth))
        is_narrow = self.storage == "16-bit"
        return matrix.astype(ml_dtypes.bfloat16).astype(np.float32) if is_narrow else matrix

    def project(self, x: str, y: str, depth: int, width: int, *, biased: bool = False) -> str:
        if biased:
            self.constants[f"{y}_bias"] = self.floats(width)
            return self.project(x, f"{y}_sums", depth, width) + f" {y} = Add({y}_sums, {y}_bias) "
        if "DequantizeLinear" in self.storage:
            return self._dequantized(x, y, depth, width)
        if self.storage in ("float32", "16-bit", "int16"):
            self.constants[f"{y}_weights"] = self.matrix(depth, width)
            return f" {y} = MatMul({x}, {y}_weights) "
        bits, block = int(self.storage[0]), 16 if "blocks of 16" in self.storage else 32
        blocks, level = -(-depth // block), 0 if "in float" in self.storage else 4
        stored = [self.random.integers(0, 256, (width, blocks, block * bits // 8), np.uint8)]
        stored.append(self.floats(width, blocks) / np.float32(2**bits * math.sqrt(depth) / 4))
        if "float zero points" in self.storage:
            stored.append(8 + self.floats(width, blocks))
        elif "zero points" in self.storage:
            stored.append(self.random.integers(0, 256, (width, -(-blocks * bits // 8)), np.uint8))
        names = [f"{y}_{part}" for part in ("weights", "scales", "zeros")[: len(stored)]]
        self.constants.update(zip(names, stored, strict=True))
        sizes = f"K={depth}, N={width}, bits={bits}, block_size={block}, accuracy_level={level}"
        return f" {y} = com.microsoft.MatMulNBits<{sizes}>({x}, {', '.join(names)}) "

    def _dequantized(self, x: str, y: str, depth: int, width: int) -> str:
        """8 bits, with a scale for each column or one for all."""
        is_transposed = "transposed" in self.storage or "Transpose" in self.storage
        codes = self.random.integers(-127, 128, (depth, width), np.int8)
        self.constants[f"{y}_codes"] = codes.T if is_transposed else codes
        scales = np.abs(self.floats(width)) / np.float32(64 * math.sqrt(depth))
        self.constants[f"{y}_scales"] = (
            np.array(scales[0]) if "one scale" in self.storage else scales
        )
        axis = 0 if is_transposed else 1
        matrix = f" {y}_weights = DequantizeLinear<axis={axis}>({y}_codes, {y}_scales)"
        if "Transpose" in self.storage:
            matrix += f" {y}_turned = Transpose<perm=[1, 0]>({y}_weights)"
            return f"{matrix} {y} = MatMul({x}, {y}_turned) "
        product = "Gemm<transB=1>" if is_transposed else "MatMul"
        return f"{matrix} {y} = {product}({x}, {y}_weights) "

    def finish(self, body: str, *outputs: str) -> Case:
        imports = '["": 20, "com.microsoft": 1]'
        text = f"<ir_version: 10, opset_import: {imports}> g () => () {{ {body} }}"
        model = onnx.parser.parse_model(text)
        model.graph.input.extend(self.inputs)
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
        model.graph.initializer.extend(
            map(numpy_helper.from_array, self.constants.values(), self.constants)
        )
        return model, self.feeds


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


def scan(axis: int, is_static: bool, rows: int, width: int, *_: int) -> Case:
    builder = Builder()
    builder.input("x", builder.floats(rows, width), is_static=is_static)
    builder.constants["axis"] = np.array(axis)
    return builder.finish("y = CumSum(x, axis)", "y")


def xor_sum(rows: int, width: int, *_: int) -> Case:
    builder = Builder()
    for name in "ab":
        builder.input(name, builder.random.integers(-999, 999, (rows, width), np.int16))
    return builder.finish("x = BitwiseXor(a, b) w = Cast<to=7>(x) y = ReduceSum(w)", "y")


def linear(storage: str, rows: int, depth: int, width: int, _: int) -> Case:
    builder = Builder(storage)
    builder.input("x", builder.floats(rows, depth))
    return builder.finish(builder.project("x", "y", depth, width), "y")


def linear_with_epilogues(rows: int, depth: int, width: int, _: int) -> Case:
    builder = Builder()
    builder.input("x", builder.floats(rows, depth))
    builder.input("r", builder.floats(rows, width))
    product = builder.project("x", "a", depth, width, biased=True)
    return builder.finish(f"{product} {ACTIVATIONS['ReLU']} y = Add(t, r)", "y")


def normalized_group(rows: int, depth: int, width: int, other: int) -> Case:
    builder = Builder("16-bit")
    builder.input("x", builder.floats(rows, depth))
    builder.constants["gain"] = builder.floats(depth)
    body = "n = SimplifiedLayerNormalization(x, gain)"
    for name, size in zip("qkv", (width, min(other, width), min(other, width)), strict=True):
        body += builder.project("n", name, depth, size)
    return builder.finish(body, *"qkv")


def mlp(activation: str, storage: str, rows: int, depth: int, hidden: int, width: int) -> Case:
    builder = Builder(storage)
    builder.input("x", builder.floats(rows, depth))
    up = builder.project("x", "a", depth, hidden)
    return builder.finish(
        up + ACTIVATIONS[activation] + builder.project("t", "y", hidden, width), "y"
    )


def gated_mlp(storage: str, rows: int, depth: int, hidden: int, width: int) -> Case:
    builder = Builder(storage)
    builder.input("x", builder.floats(rows, depth))
    body = builder.project("x", "a", depth, hidden) + builder.project("x", "b", depth, hidden)
    body += f"{ACTIVATIONS['Swish']} h = Mul(t, b)" + builder.project("h", "y", hidden, width)
    return builder.finish(body, "y")


def embedding(is_tied: bool, rows: int, depth: int, count: int, _: int) -> Case:
    builder = Builder("16-bit")
    builder.input("i", builder.random.integers(0, count, rows))
    builder.constants["table"] = builder.matrix(depth, count).T.copy()
    if is_tied:
        return builder.finish("x = Gather(table, i) w = Transpose(table) y = MatMul(x, w)", "y")
    return builder.finish("y = Gather(table, i)", "y")


def convolutions(form: str, rows: int, *widths: int) -> Case:
    """Three in a row, each with a Swish, on an image of up to 90x90."""
    builder, side = Builder(), math.isqrt(4 * rows)
    channels = [2 + (width - 2) % 383 for width in widths]
    channels += channels[:1]
    windows = {"1x1": (1, 1), "3x3": (3, 1), "strided 3x3": (3, 2), "depthwise": (1, 1)}
    builder.feeds["x0"] = builder.floats(1, channels[0], side, side)
    shape = [1, channels[0], "height", "width"]
    builder.inputs.append(helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, shape))
    body = ""
    for n in range(3):
        (size, stride), groups = windows[form], 1
        if form == "depthwise" and n == 1:
            size, groups, channels[2] = 5, channels[1], channels[1]
        inputs, outputs = channels[n] // groups, channels[n + 1]
        weights = builder.matrix(inputs * size * size, outputs).T
        builder.constants[f"w{n}"] = weights.reshape(outputs, inputs, size, size)
        builder.constants[f"b{n}"] = builder.floats(outputs)
        window = f"pads={[size // 2] * 4}, strides={[stride] * 2}, group={groups}"
        body += f"a{n} = Conv<{window}>(x{n}, w{n}, b{n}) s{n} = Sigmoid(a{n}) "
        body += f"x{n + 1} = Mul(a{n}, s{n}) "
    return builder.finish(body, "x3")


def attention(build: Callable[[Sizes], Case], rows: int, *widths: int) -> Case:
    return build(Sizes.of_sweep(rows, *widths))


def unmasked_attention(heads: int, queries: int, keys: int, depth: int) -> Case:
    builder = Builder()
    for name, length in (("q", queries), ("k", keys), ("v", keys)):
        builder.feeds[name] = builder.floats(1, heads, length, depth)
        shape = ["batch", heads, "queries" if name == "q" else "keys", depth]
        builder.inputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    builder.constants["scale"] = np.array(depth**-0.5, np.float32)
    scores = "t = Transpose<perm=[0, 1, 3, 2]>(k) a = MatMul(q, t) s = Mul(a, scale)"
    return builder.finish(f"{scores} p = Softmax<axis=-1>(s) y = MatMul(p, v)", "y")


def few_keys(rows: int, *widths: int) -> Case:
    """Up to 4,096 queries on 1 to 64 keys, as in cross-attention to a short prompt."""
    depth = 8 * (1 + widths[1] % 31)
    return unmasked_attention(1 + widths[2] % 7, 2 * rows, 1 + (widths[0] - 1) % 64, depth)


def shallow_heads(rows: int, *widths: int) -> Case:
    """Heads of depth 2 to 16, on up to 2,048 keys."""
    depth = 2 + widths[1] % 15
    return unmasked_attention(2 + widths[2] % 7, min(rows, 512), min(widths[0], 2048), depth)


ATTENTIONS: dict[str, Callable[[Sizes], Case]] = {
    "GroupQueryAttention": partial(attention_models.group_query, "float32"),
    "GroupQueryAttention, float16": partial(attention_models.group_query, "float16"),
    "Attention, an encoder's": partial(attention_models.spelled, "float32", False),
    "Attention, a decoder's": partial(attention_models.spelled, "float32", True),
    "Attention, a decoder's, float16": partial(attention_models.spelled, "float16", True),
    "Attention, the standard op": attention_models.standard,
    "MultiHeadAttention": attention_models.multi_head,
}
CONVOLUTIONS = ["1x1", "3x3", "strided 3x3", "depthwise"]
STORAGES = ["float32", "16-bit", "4-bit", "8-bit", "int16", "4-bit in float", "8-bit in float"]
STORAGES += ["8-bit, zero points", "4-bit, blocks of 16", "4-bit, float zero points"]
STORAGES += ["DequantizeLinear", "DequantizeLinear, transposed"]
STORAGES += ["DequantizeLinear, one scale", "DequantizeLinear, then a Transpose"]
FAMILIES: dict[str, Callable[..., Case]] = {
    "Swish": swish,
    **{f"GLU, {name}": partial(glu, name, "float32") for name in ACTIVATIONS},
    "GLU, Swish, float16": partial(glu, "Swish", "float16"),
    **{f"Packed GLU, {name}": partial(packed_glu, name) for name in ("Swish", "ReLU")},
    "CumSum, last axis": partial(scan, 1, True),
    "CumSum, dynamic last axis": partial(scan, 1, False),
    "CumSum, first axis": partial(scan, 0, True),
    "ReduceXorSum": xor_sum,
    **{f"Linear, {storage}": partial(linear, storage) for storage in STORAGES},
    "Linear with bias, ReLU and residual": linear_with_epilogues,
    "Linear, three after a normalization": normalized_group,
    "MLP, ReLU, float32": partial(mlp, "ReLU", "float32"),
    "MLP, GELU, 16-bit": partial(mlp, "GELU", "16-bit"),
    "MLP, GELU, int16": partial(mlp, "GELU", "int16"),
    **{f"Gated MLP, {storage}": partial(gated_mlp, storage) for storage in STORAGES[:5]},
    "Embedding": partial(embedding, False),
    "Embedding, tied to a head": partial(embedding, True),
    **{name: partial(attention, build) for name, build in ATTENTIONS.items()},
    "Attention, few keys": few_keys,
    "Attention, shallow heads": shallow_heads,
    **{f"Conv, {form}": partial(convolutions, form) for form in CONVOLUTIONS},
}
