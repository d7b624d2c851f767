"""Gated MLPs with seeded weights, as models and in float64."""

from dataclasses import dataclass

import numpy as np

from support import gates, models


@dataclass(kw_only=True)
class Weights:
    """Projections in one format. A subclass sets `signature` and `body`."""

    dtype: str = "float32"
    exact_in: tuple = ()  # the types that hold each projection's weights, or their scales
    biased: bool = False
    block_size: int = 0  # of 4-bit weights
    zero_points: bool = False
    level: int = 0
    opset: int = 20
    seed: int = 0

    def __post_init__(self):
        self._random = np.random.default_rng(self.seed)
        self.constants, self._exact = {}, {}

    def model(self):
        return models.parse(
            self.signature, self.body, self.constants, dtype=self.dtype, opset=self.opset
        )

    def _project(self, x, y, depth, width, index):
        def rounded(array):
            return array.astype(self.exact_in[index] if self.exact_in else self.dtype).astype(
                self.dtype
            )

        random, product = self._random, f"{y}_product" if self.biased else y
        if self.block_size:
            blocks = -(-depth // self.block_size)
            codes = random.integers(0, 16, (width, blocks, self.block_size), np.uint8)
            scales = rounded(random.uniform(-0.4, 0.4, (width, blocks)) / np.sqrt(depth))
            zeros = random.integers(0, 16, (width, blocks + blocks % 2), np.uint8)
            self.constants[f"{y}_weight"] = codes[..., 0::2] | codes[..., 1::2] << 4
            self.constants[f"{y}_scales"] = scales
            if self.zero_points:
                self.constants[f"{y}_zeros"] = zeros[:, 0::2] | zeros[:, 1::2] << 4
            centred = codes.astype(float) - (zeros[:, :blocks, None] if self.zero_points else 8)
            weight = (centred * scales.astype(float)[..., None]).reshape(width, -1)[:, :depth].T
            text = (
                f" {product} = com.microsoft.MatMulNBits<K={depth}, N={width}, bits=4,"
                f" block_size={self.block_size}, accuracy_level={self.level}>"
                f"({x}, {y}_weight, {y}_scales{f', {y}_zeros' if self.zero_points else ''}) "
            )
        else:
            weight = rounded(random.standard_normal((depth, width)) / np.sqrt(depth))
            self.constants[f"{y}_weight"] = weight
            text = f" {product} = MatMul({x}, {y}_weight) "
        bias = np.zeros(width)
        if self.biased:
            bias = self.constants[f"{y}_bias"] = random.standard_normal(width).astype(self.dtype)
            text += f"{y} = Add({product}, {y}_bias) "
        self._exact[y] = lambda rows: rows @ weight.astype(float) + bias.astype(float)
        return text


@dataclass
class Block(Weights):
    sizes: tuple = (24, 72, 40)  # input, hidden, output
    gate: str = "SwiGLU"
    packed: bool = False

    def __post_init__(self):
        super().__post_init__()
        self.constants |= gates.constants(self.gate)
        inputs, hidden, outputs = self.sizes
        if self.packed:
            body = self._project("x", "ab", inputs, 2 * hidden, 0)
            body += " a, b = Split<axis=-1, num_outputs=2>(ab) "
        else:
            body = self._project("x", "a", inputs, hidden, 0)
            body += self._project("x", "b", inputs, hidden, 1)
        body += gates.SPELLINGS[self.gate] + self._project("h", "y", hidden, outputs, 2)
        self.body, self.signature = body, f"(T[N,{inputs}] x) => (T[N,{outputs}] y)"

    def rows(self, count, seed=0):
        return (
            np.random.default_rng(seed).standard_normal((count, self.sizes[0])).astype(self.dtype)
        )

    def exact(self, x):
        x = x.astype(float)
        if self.packed:
            gate, value = np.split(self._exact["ab"](x), 2, axis=-1)
        else:
            gate, value = self._exact["a"](x), self._exact["b"](x)
        return self._exact["y"](gates.exact(self.gate, gate, value, self.dtype))
