"""Gated MLPs with seeded weights, as models and in float64."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from families.activation import gates
from support import models


def in_bytes(numbers, bits):
    """Packs each row into bytes, as MatMulNBits does."""
    numbers = numbers.astype(np.uint8)
    if bits == 8:
        return numbers
    numbers = np.pad(numbers, [(0, 0), (0, numbers.shape[1] % 2)])
    return numbers[:, 0::2] | numbers[:, 1::2] << 4


@dataclass(kw_only=True)
class Weights:
    """Builds projections in one weight format. A subclass sets `signature` and `body`."""

    dtype: str = "float32"
    exact_in: tuple = ()  # the types that hold each projection's weights, or their scales
    biased: bool = False
    block_size: int | tuple = 0  # zero for float weights; a tuple has one for each projection
    bits: int | tuple = 4
    zero_points: bool | str = False  # or "float"
    # "signed" or "unsigned" codes behind a DequantizeLinear. A block size of 0 is then per channel.
    dequantized: str = ""
    transposed: bool = False  # whether a Transpose follows the DequantizeLinear
    level: int = 0
    opset: int = 0
    seed: int = 0

    def __post_init__(self):
        self._random = np.random.default_rng(self.seed)
        self.constants, self.matrices, self._exact = {}, {}, {}
        self.opset = self.opset or (21 if self.dequantized else 20)

    def model(self):
        return models.parse(
            self.signature, self.body, self.constants, dtype=self.dtype, opset=self.opset
        )

    def _rounded(self, array, index):
        return array.astype(self.exact_in[index] if self.exact_in else self.dtype).astype(
            self.dtype
        )

    def _quantize(self, x, y, product, K, N, index):
        """Returns the nodes as ONNX text, and the matrix in float64."""
        bits, block = (
            n[index] if isinstance(n, tuple) else n for n in (self.bits, self.block_size)
        )
        random, top, size = self._random, 2**bits, block or K
        blocks = -(-K // size)
        min_code = -top // 2 if self.dequantized == "signed" else 0
        codes = min_code + random.integers(0, top, (N, blocks * size))
        scales = random.uniform(-6.4, 6.4, (N, blocks)) / top / np.sqrt(K)
        scales = self._rounded(scales, index)
        zeros = np.full((N, blocks), 0 if self.dequantized else top // 2)
        if self.zero_points == "float":
            zeros = random.uniform(0, top, zeros.shape).astype(self.dtype)
        elif self.zero_points:
            zeros = min_code + random.integers(0, top, zeros.shape)
        centred = codes.reshape(N, blocks, size) - zeros.astype(float)[..., None]
        matrix = (centred * scales.astype(float)[..., None]).reshape(N, -1)[:, :K].T

        if self.dequantized:
            dtype = getattr(ml_dtypes if bits == 4 else np, f"{'' if min_code else 'u'}int{bits}")
            stored = [codes[:, :K].astype(dtype), scales, zeros.astype(dtype)]
            stored = [array if self.transposed else array.T for array in stored]
            stored[1:] = [array if block else array.ravel() for array in stored[1:]]
            axis = int(self.transposed == bool(block))
            sizes = f"axis={axis}" + (f", block_size={block}" if block else "")
            text = f" {y}_wide = DequantizeLinear<{sizes}>(TENSORS) "
            text += f"{y}_turned = Transpose({y}_wide) " * self.transposed
            text += f"{product} = MatMul({x}, {y}_{'turned' if self.transposed else 'wide'}) "
        else:
            stored = [in_bytes(codes, bits).reshape(N, blocks, -1), scales]
            stored.append(zeros if self.zero_points == "float" else in_bytes(zeros, bits))
            sizes = f"K={K}, N={N}, bits={bits}, block_size={block}"
            text = f" {product} = com.microsoft.MatMulNBits<{sizes}, accuracy_level={self.level}>"
            text += f"({x}, TENSORS) "
        names = [f"{y}_weight", f"{y}_scales", f"{y}_zeros"][: 2 + bool(self.zero_points)]
        self.constants.update(zip(names, stored, strict=False))
        return text.replace("TENSORS", ", ".join(names)), matrix

    def _project(self, x, y, K, N, index):
        random, product = self._random, f"{y}_product" if self.biased else y
        if self.block_size or self.dequantized:
            text, weight = self._quantize(x, y, product, K, N, index)
        else:
            weight = self._rounded(random.standard_normal((K, N)) / np.sqrt(K), index)
            self.constants[f"{y}_weight"] = weight
            text = f" {product} = MatMul({x}, {y}_weight) "
        self.matrices[y] = weight
        bias = np.zeros(N)
        if self.biased:
            bias = self.constants[f"{y}_bias"] = random.standard_normal(N).astype(self.dtype)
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
