"""Attention, in the forms of attention_models.py and in a few more."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import attention_models
import numpy as np
import onnx
from attention_models import Case, Sizes
from onnx import helper

from sweep_models.builder import Builder, Groups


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


GROUPS: Groups = {
    "Attention": {
        **{name: partial(attention, build) for name, build in ATTENTIONS.items()},
        "Attention, few keys": few_keys,
        "Attention, small heads": small_heads,
        "Attention, channels first": channels_first,
        "Attention, with packed projections": packed_attention,
    },
}
