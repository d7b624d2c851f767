"""Builds a model with one site of each family, from a number of rows and three widths.

The number of rows stays dynamic in the model, so the optimizer cannot know it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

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
# These activations have no GLU, so they are fused only into the product before them.
EPILOGUES = {
    "Sigmoid": "t = Sigmoid(a)",
    "Clip": "low = Constant<value_float=0.0>() high = Constant<value_float=6.0>()"
    " t = Clip(a, low, high)",
    "HardSwish": "t = HardSwish(a)",
}


class Builder:
    """Collects a model's inputs and weights. `storage` says how its matrices are stored."""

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

    def matrix(self, k: int, n: int) -> Array:
        matrix = self.floats(k, n) / np.float32(math.sqrt(k))
        is_narrow = self.storage == "16-bit"
        return matrix.astype(ml_dtypes.bfloat16).astype(np.float32) if is_narrow else matrix

    def project(self, x: str, y: str, k: int, n: int, *, biased: bool = False) -> str:
        """Adds the weights of a K x N projection from x to y, and returns its nodes as text."""
        if biased:
            self.constants[f"{y}_bias"] = self.floats(n)
            return self.project(x, f"{y}_sums", k, n) + f" {y} = Add({y}_sums, {y}_bias) "
        if "DequantizeLinear" in self.storage:
            return self._dequantized(x, y, k, n)
        if self.storage in ("float32", "16-bit", "int16"):
            self.constants[f"{y}_weights"] = self.matrix(k, n)
            return f" {y} = MatMul({x}, {y}_weights) "
        bits, block = int(self.storage[0]), 16 if "blocks of 16" in self.storage else 32
        blocks, level = -(-k // block), 0 if "in float" in self.storage else 4
        stored = [self.random.integers(0, 256, (n, blocks, block * bits // 8), np.uint8)]
        stored.append(self.floats(n, blocks) / np.float32(2**bits * math.sqrt(k) / 4))
        if "float zero points" in self.storage:
            stored.append(8 + self.floats(n, blocks))
        elif "zero points" in self.storage:
            stored.append(self.random.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8))
        names = [f"{y}_{part}" for part in ("weights", "scales", "zeros")[: len(stored)]]
        self.constants.update(zip(names, stored, strict=True))
        sizes = f"K={k}, N={n}, bits={bits}, block_size={block}, accuracy_level={level}"
        return f" {y} = com.microsoft.MatMulNBits<{sizes}>({x}, {', '.join(names)}) "

    def _dequantized(self, x: str, y: str, k: int, n: int) -> str:
        """Stores the weights in 8 bits, with a scale for each column or one for the matrix."""
        is_transposed = "transposed" in self.storage or "Transpose" in self.storage
        codes = self.random.integers(-127, 128, (k, n), np.int8)
        self.constants[f"{y}_codes"] = codes.T if is_transposed else codes
        scales = np.abs(self.floats(n)) / np.float32(64 * math.sqrt(k))
        self.constants[f"{y}_scales"] = (
            np.array(scales[0]) if "one scale" in self.storage else scales
        )
        axis = 0 if is_transposed else 1
        matrix = f" {y}_weights = DequantizeLinear<axis={axis}>({y}_codes, {y}_scales)"
        if "Transpose" in self.storage:
            matrix += f" {y}_transposed = Transpose<perm=[1, 0]>({y}_weights)"
            return f"{matrix} {y} = MatMul({x}, {y}_transposed) "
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


class Chain(NamedTuple):
    """Describes three convolutions in a row."""

    side: int = 3
    stride: int = 1
    activation: str = "Swish"
    is_depthwise: bool = False  # whether the second is a depthwise one with windows of 5
    has_norms: bool = False  # whether a group norm comes before each activation
    pixels: str = "square"  # or a "row", a "sequence", or a batch of "tiny" images
    tail: str = ""  # the text that turns x3 into y


def _image_sizes(pixels: str, rows: int) -> tuple[int, list[int]]:
    """Returns the batch and the sides of an input that has up to four pixels for each row."""
    if pixels == "tiny":
        return -(-rows // 8), [1 + rows % 6] * 2
    sides = {"square": [math.isqrt(4 * rows)] * 2, "row": [1, 4 * rows], "sequence": [4 * rows]}
    return 1, sides[pixels]


def convolutions(chain: Chain, rows: int, *widths: int) -> Case:
    builder, (batch, sides) = Builder(), _image_sizes(chain.pixels, rows)
    channels = [2 + (width - 2) % 383 for width in widths]
    channels += channels[:1]
    builder.feeds["x0"] = builder.floats(batch, channels[0], *sides)
    shape = [batch, channels[0], *["height", "width"][: len(sides)]]
    builder.inputs.append(helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, shape))
    body = ""
    for n in range(3):
        size, groups = chain.side, 1
        if chain.is_depthwise and n == 1:
            size, groups, channels[2] = 5, channels[1], channels[1]
        inputs, outputs, kernel = channels[n] // groups, channels[n + 1], [size] * len(sides)
        weights = builder.matrix(inputs * math.prod(kernel), outputs).T
        builder.constants[f"w{n}"] = weights.reshape(outputs, inputs, *kernel)
        builder.constants[f"b{n}"] = builder.floats(outputs)
        pads, strides = [size // 2] * 2 * len(sides), [chain.stride] * len(sides)
        body += f"c{n} = Conv<pads={pads}, strides={strides}, group={groups}>(x{n}, w{n}, b{n}) "
        body += _group_norm(builder, n, outputs) if chain.has_norms else f"a{n} = Identity(c{n}) "
        if chain.activation == "Swish":
            body += f"s{n} = Sigmoid(a{n}) x{n + 1} = Mul(a{n}, s{n}) "
        else:
            body += f"x{n + 1} = {chain.activation}(a{n}) "
    if "twice" in chain.tail:
        builder.constants["twice"] = np.array([1, 1, 2, 2], np.float32)
    if "spread" in chain.tail:
        builder.constants["spread"] = builder.floats(channels[3], 8, 2, 2)
    return builder.finish(body + chain.tail, "y" if chain.tail else "x3")


def _group_norm(builder: Builder, n: int, channels: int) -> str:
    groups = math.gcd(channels, 32)
    builder.constants[f"grouped{n}"] = np.array([0, groups, -1], np.int64)
    builder.constants[f"each{n}"] = builder.floats(groups)
    builder.constants[f"column{n}"] = builder.floats(channels, 1, 1)
    return f"""g{n} = Reshape(c{n}, grouped{n}) i{n} = InstanceNormalization(g{n}, each{n}, each{n})
        z{n} = Shape(c{n}) r{n} = Reshape(i{n}, z{n}) m{n} = Mul(r{n}, column{n})
        a{n} = Add(m{n}, column{n}) """


def experts(storage: str, rows: int, width: int, hidden: int, other: int) -> Case:
    """Routes each of up to 256 rows to 2 of 3 to 9 experts."""
    builder, count, rows = Builder(storage), 3 + other % 7, min(rows, 256)
    block = 32 if "by column" not in storage and "float" not in storage else 2
    width, hidden = (-(-min(size, 2048) // block) * block for size in (width, hidden))
    builder.input("x", builder.floats(rows, width))
    builder.input("logits", builder.floats(rows, count))
    stated, inputs = 'k=2, activation_type="swiglu", swiglu_fusion=1', []
    bits = 0 if "float" in storage else int(storage[0])
    for name, N, K in (("up", 2 * hidden, width), ("down", width, hidden)):
        if bits:
            builder.constants[name] = builder.random.integers(
                0, 256, (count, N, K * bits // 8), np.uint8
            )
            scales = builder.floats(count, N, *([K // block] if block > 2 else []))
            builder.constants[f"{name}_scales"] = np.abs(scales) / np.float32(
                2**bits * math.sqrt(K) / 4
            )
        else:
            builder.constants[name] = builder.matrix(K, count * N).T.reshape(count, N, K)
        inputs.append(f'{name}, {name}_scales, ""' if bits else f'{name}, ""')
    if bits:
        stated += f", expert_weight_bits={bits}" + f", block_size={block}" * (block > 2)
        stated += ", accuracy_level=4" * ("level 4" in storage)
    op_type = "QMoE" if bits else "MoE"
    return builder.finish(
        f"y = com.microsoft.{op_type}<{stated}>(x, logits, {', '.join(inputs)})", "y"
    )


def linear_attention(rows: int, *widths: int) -> Case:
    """Reads up to 512 tokens with 1 to 8 heads, whose keys and values have 2 to 256 numbers."""
    builder, heads, tokens = Builder(), 1 + widths[2] % 8, min(rows, 512)
    key_dim, value_dim = (2 + (width - 2) % 255 for width in widths[:2])
    for name, head_dim in (("q", key_dim), ("k", key_dim), ("v", value_dim)):
        builder.input(
            name, builder.floats(1, tokens, heads * head_dim) / np.float32(2 * head_dim**0.5)
        )
    builder.input("past", builder.floats(1, heads, key_dim, value_dim))
    builder.input("decay", -np.abs(builder.floats(1, tokens, heads)))
    builder.input("beta", np.full((1, tokens, heads), 0.5, np.float32))
    op = f"com.microsoft.LinearAttention<q_num_heads={heads}, kv_num_heads={heads}>"
    return builder.finish(f"y, present = {op}(q, k, v, past, decay, beta)", "y", "present")


def causal_convolution(is_transposed: bool, rows: int, channels: int, other: int, _: int) -> Case:
    builder, taps, tokens = Builder(), 2 + other % 3, min(rows, 512)
    builder.input(
        "x", builder.floats(1, *((tokens, channels) if is_transposed else (channels, tokens)))
    )
    builder.input("past", builder.floats(1, channels, taps - 1))
    builder.constants["w"] = builder.floats(channels, 1, taps)
    op = 'com.microsoft.CausalConvWithState<ndim=1, activation="silu">'
    body = f'y, present = {op}(x, w, "", past)'
    if is_transposed:
        swap = "Transpose<perm=[0, 2, 1]>"
        body = f't = {swap}(x) c, present = {op}(t, w, "", past) y = {swap}(c)'
    return builder.finish(body, "y", "present")


def gated_norm(rows: int, width: int, *_: int) -> Case:
    builder = Builder()
    for name in ("x", "gate"):
        builder.input(name, builder.floats(rows, width))
    builder.constants["scale"] = builder.floats(width)
    return builder.finish("y = com.microsoft.GatedRMSNorm(x, scale, gate)", "y")


def attention(build: Callable[[Sizes], Case], rows: int, *widths: int) -> Case:
    return build(Sizes.of_sweep(rows, *widths))


def unmasked_attention(heads: int, queries: int, keys: int, head_dim: int) -> Case:
    builder = Builder()
    for name, length in (("q", queries), ("k", keys), ("v", keys)):
        builder.feeds[name] = builder.floats(1, heads, length, head_dim)
        shape = ["batch", heads, "queries" if name == "q" else "keys", head_dim]
        builder.inputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    builder.constants["scale"] = np.array(head_dim**-0.5, np.float32)
    scores = "t = Transpose<perm=[0, 1, 3, 2]>(k) a = MatMul(q, t) s = Mul(a, scale)"
    return builder.finish(f"{scores} p = Softmax<axis=-1>(s) y = MatMul(p, v)", "y")


def few_keys(rows: int, *widths: int) -> Case:
    """Attends from up to 4,096 queries to 1 to 64 keys, like cross-attention to a short prompt."""
    head_dim = 8 * (1 + widths[1] % 31)
    return unmasked_attention(1 + widths[2] % 7, 2 * rows, 1 + (widths[0] - 1) % 64, head_dim)


def small_heads(rows: int, *widths: int) -> Case:
    """Attends to at most 2,048 keys, with a head_dim of 2 to 16."""
    head_dim = 2 + widths[1] % 15
    return unmasked_attention(2 + widths[2] % 7, min(rows, 512), min(widths[0], 2048), head_dim)


def channels_first(rows: int, *widths: int) -> Case:
    """Attends among up to 1,024 pixels whose channels come first, as in YOLO's detectors."""
    builder, heads, pixels = Builder(), 1 + widths[2] % 6, min(rows, 1024)
    for name, width in zip("qkv", (widths[0], widths[0], widths[1]), strict=True):
        builder.feeds[name] = builder.floats(1, heads, 8 * (1 + width % 12), pixels)
        shape = [*builder.feeds[name].shape[:3], "pixels"]
        builder.inputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    builder.constants["scale"] = np.array(0.17, np.float32)
    swap = "Transpose<perm=[0, 1, 3, 2]>"
    scores = f"t = {swap}(q) a = MatMul(t, k) s = Mul(a, scale)"
    return builder.finish(f"{scores} p = Softmax<axis=-1>(s) w = {swap}(p) y = MatMul(v, w)", "y")


def packed_attention(rows: int, *widths: int) -> Case:
    """Runs com.microsoft Attention on two padded sequences of up to 256 tokens."""
    builder, heads, tokens = Builder(), 1 + widths[2] % 12, min(rows, 256)
    width = heads * 8 * (1 + widths[0] % 8)
    builder.feeds |= {"x": builder.floats(2, tokens, width), "mask": np.ones((2, tokens), np.int32)}
    builder.feeds["mask"][1, 1 + tokens // 2 :] = 0
    builder.inputs += [
        helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", "tokens", width]),
        helper.make_tensor_value_info("mask", onnx.TensorProto.INT32, ["batch", "tokens"]),
    ]
    builder.constants |= {"w": builder.matrix(width, 3 * width), "b": builder.floats(3 * width)}
    return builder.finish(f"y = com.microsoft.Attention<num_heads={heads}>(x, w, b, mask)", "y")


ATTENTIONS: dict[str, Callable[[Sizes], Case]] = {
    "GroupQueryAttention": partial(attention_models.group_query, "float32"),
    "GroupQueryAttention, float16": partial(attention_models.group_query, "float16"),
    "GroupQueryAttention, sliding with sinks": attention_models.sliding_with_sinks,
    "Attention, an encoder's": partial(attention_models.decomposed, "float32", False),
    "Attention, a decoder's": partial(attention_models.decomposed, "float32", True),
    "Attention, a decoder's, float16": partial(attention_models.decomposed, "float16", True),
    "Attention, the standard op": attention_models.standard,
    "MultiHeadAttention": attention_models.multi_head,
}
# Each form has a kernel size and a stride. "depthwise" puts a depthwise 5x5 between two 1x1s.
CONVOLUTIONS = {
    "1x1": Chain(1),
    "1x1 with GELU": Chain(1, activation="Gelu"),
    "3x3": Chain(),
    "3x3 with ReLU": Chain(activation="Relu"),
    "5x5 with LeakyReLU": Chain(5, activation="LeakyRelu"),
    "strided 3x3": Chain(stride=2),
    "depthwise": Chain(1, is_depthwise=True),
    "3x3 with group norms": Chain(has_norms=True),
    "3x3 on one row": Chain(pixels="row"),
    "3x3 on tiny images": Chain(activation="Relu", pixels="tiny"),
    "3x3, then a bilinear Resize": Chain(tail='y = Resize<mode="linear">(x3, , twice)'),
    "3x3, then a ConvTranspose": Chain(tail="y = ConvTranspose<strides=[2,2]>(x3, spread)"),
    "7 taps in one dimension": Chain(7, activation="LeakyRelu", pixels="sequence"),
    "strided in one dimension": Chain(stride=2, activation="Gelu", pixels="sequence"),
    "depthwise in one dimension": Chain(1, is_depthwise=True, pixels="sequence"),
}
FLOAT_STORAGES = ["float32", "16-bit"]
# "In float" means accuracy level 0. The other MatMulNBits nodes have level 4.
QUANTIZED_STORAGES = ["4-bit", "8-bit", "4-bit in float", "8-bit in float"]
QUANTIZED_STORAGES += ["8-bit, zero points", "4-bit, blocks of 16", "4-bit, float zero points"]
QUANTIZED_STORAGES += ["DequantizeLinear", "DequantizeLinear, transposed"]
QUANTIZED_STORAGES += ["DequantizeLinear, one scale", "DequantizeLinear, then a Transpose"]
EXPERT_STORAGES = ["float32", "4-bit", "4-bit at level 4", "4-bit by column", "8-bit"]
# Each group is one row of the table in docs/benchmarks.md.
GROUPS: dict[str, dict[str, Callable[..., Case]]] = {
    "Swish and GLUs": {
        "Swish": swish,
        **{f"GLU, {name}": partial(glu, name, "float32") for name in ACTIVATIONS},
        "GLU, Swish, float16": partial(glu, "Swish", "float16"),
        **{f"Packed GLU, {name}": partial(packed_glu, name) for name in ("Swish", "ReLU")},
    },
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
    "Attention": {
        **{name: partial(attention, build) for name, build in ATTENTIONS.items()},
        "Attention, few keys": few_keys,
        "Attention, small heads": small_heads,
        "Attention, channels first": channels_first,
        "Attention, with packed projections": packed_attention,
    },
    "Convolutions": {f"Conv, {name}": partial(convolutions, x) for name, x in CONVOLUTIONS.items()},
    "Experts": {f"MoE, {storage}": partial(experts, storage) for storage in EXPERT_STORAGES},
    "Layers of hybrids": {
        "LinearAttention": linear_attention,
        "Causal convolution": partial(causal_convolution, False),
        "Causal convolution between Transposes": partial(causal_convolution, True),
        "GatedRMSNorm": gated_norm,
    },
    "CumSum and ReduceXorSum": {
        "CumSum, last axis": partial(scan, 1, True),
        "CumSum, dynamic last axis": partial(scan, 1, False),
        "CumSum, first axis": partial(scan, 0, True),
        "ReduceXorSum": xor_sum,
    },
}
FAMILIES = {name: build for group in GROUPS.values() for name, build in group.items()}
