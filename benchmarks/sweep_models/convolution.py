"""Chains of three convolutions."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
from attention_models import Case
from onnx import helper

from sweep_models.builder import Builder, Groups


class Chain(NamedTuple):
    """Describes three convolutions in a row."""

    side: int = 3
    stride: int = 1
    activation: str = "Swish"
    is_depthwise: bool = False  # whether the second is a depthwise one with windows of 5
    has_norms: bool = False  # whether a group norm comes before each activation
    pixels: str = "square"  # or a "row", a "sequence", or a batch of "strips" or "tiny" images
    tail: str = ""  # the text that turns x3 into y


def _image_sizes(pixels: str, rows: int) -> tuple[int, list[int]]:
    """Returns the batch and the sides of an input that has up to four pixels for each row."""
    if pixels == "tiny":
        return -(-rows // 8), [1 + rows % 6] * 2
    if pixels == "strips":
        return -(-rows // 8), [1 + rows % 2, 16 + rows % 17]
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


# "depthwise" puts a depthwise 5x5 between two 1x1s.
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
    "3x3 on short strips": Chain(activation="Relu", pixels="strips"),
    "3x3 on tiny images": Chain(activation="Relu", pixels="tiny"),
    "3x3, then a bilinear Resize": Chain(tail='y = Resize<mode="linear">(x3, , twice)'),
    "3x3, then a ConvTranspose": Chain(tail="y = ConvTranspose<strides=[2,2]>(x3, spread)"),
    "7 taps in one dimension": Chain(7, activation="LeakyRelu", pixels="sequence"),
    "strided in one dimension": Chain(stride=2, activation="Gelu", pixels="sequence"),
    "depthwise in one dimension": Chain(1, is_depthwise=True, pixels="sequence"),
}


GROUPS: Groups = {
    "Convolutions": {f"Conv, {name}": partial(convolutions, x) for name, x in CONVOLUTIONS.items()},
}
