"""The recurrent layers and norms of hybrid language models."""

from __future__ import annotations

from functools import partial

import numpy as np
from attention_models import Case

from sweep_models.builder import Builder, Groups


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


GROUPS: Groups = {
    "Layers of hybrids": {
        "LinearAttention": linear_attention,
        "Causal convolution": partial(causal_convolution, False),
        "Causal convolution between Transposes": partial(causal_convolution, True),
        "GatedRMSNorm": gated_norm,
    },
}
