"""Linear layers, MLPs without a gate, and embeddings: as models, and in float64."""

from dataclasses import dataclass

import numpy as np
import onnxruntime as ort
import pytest
from families.activation import gates
from families.projection.blocks import Weights
from hypothesis import strategies as st
from support import models
from support.edges import SIZES, STORAGE

GATHERS_BYTES = ort.__version__ >= "1.23"
needs_gather_of_bytes = pytest.mark.skipif(
    not GATHERS_BYTES, reason="GatherBlockQuantized is older"
)

HAS_EIGHT_BITS = ort.__version__ >= "1.22"
needs_eight_bits = pytest.mark.skipif(not HAS_EIGHT_BITS, reason="MatMulNBits has only 4 bits")

EPSILON = 1e-5
# Each text normalizes `x` to give `n`.
NORMS = {
    "op": "n = SimplifiedLayerNormalization(x, gain) ",
    "formula": "q = Pow(x, two) m = ReduceMean(q, last) e = Add(m, epsilon) root = Sqrt(e)"
    " inverse = Reciprocal(root) u = Mul(x, inverse) n = Mul(gain, u) ",
    "layer": "n = LayerNormalization(x, gain, shift) ",
    "layer formula": "mean = ReduceMean(x, last) centered = Sub(x, mean)"
    " q = Mul(centered, centered)"
    " m = ReduceMean(q, last) e = Add(m, epsilon) root = Sqrt(e) u = Div(centered, root)"
    " scaled = Mul(u, gain) n = Add(shift, scaled) ",
}
ACTIVATIONS = {name: text for name, (text, _) in gates.ALONE.items()}


@dataclass
class Layer(Weights):
    """Projections of one input. With one, an activation and a down projection may follow."""

    depth: int = 24
    widths: tuple = (40,)
    activation: str = ""
    down: int = 0  # the N of the down projection, or 0 for none
    norm: str = ""
    scale: float = 1.0
    residual: bool = False
    output_norm: bool = False

    def __post_init__(self):
        super().__post_init__()
        body, x = NORMS.get(self.norm, ""), "n" if self.norm else "x"
        if self.norm:
            self.constants["gain"] = self._random.uniform(0.5, 2, self.depth).astype(self.dtype)
        if "formula" in self.norm:
            self.constants |= {"last": [-1], "epsilon": EPSILON}
            self.constants |= {"two": 2.0} if "two" in body else {}
        if "layer" in self.norm:
            self.constants["shift"] = self._random.normal(0, 1, self.depth).astype(self.dtype)
        self._names = self.outputs = list("abc"[: len(self.widths)])
        for index, (name, width) in enumerate(zip(self._names, self.widths, strict=True)):
            body += self._project(x, name, self.depth, width, index)
        steps = [
            (self.activation, "t", ACTIVATIONS.get(self.activation)),
            (self.down, "d", self.down and self._project("t", "d", self.widths[0], self.down, 1)),
            (self.scale != 1, "k", "k = Mul(LAST, factor)"),
            (self.residual, "y", "y = Add(r, LAST)"),
            (self.output_norm, "z", "z = LayerNormalization<epsilon=0.25>(LAST, z_gain, z_shift)"),
        ]
        for is_present, name, text in steps:
            if not is_present:
                continue
            body, self.outputs = f"{body} {text.replace('LAST', self.outputs[0])} ", [name]
        if self.activation == "Clip":
            self.constants |= gates.LIMITS
        if self.scale != 1:
            self.constants["factor"] = self.scale
        self.sizes = [self.down] if self.down else self.widths
        for name in ("z_gain", "z_shift") if self.output_norm else ():
            self.constants[name] = self._random.normal(0, 1, self.sizes[0]).astype(self.dtype)
        inputs = f"T[N,{self.depth}] x" + (f", T[N,{self.sizes[0]}] r" if self.residual else "")
        results = [
            f"T[N,{size}] {name}" for name, size in zip(self.outputs, self.sizes, strict=True)
        ]
        self.body, self.signature = body, f"({inputs}) => ({', '.join(results)})"

    def operands(self, rows):
        random = np.random.default_rng(rows)
        widths = [self.depth, *self.sizes[: self.residual]]
        return [random.standard_normal((rows, width)).astype(self.dtype) for width in widths]

    def exact(self, x, residual=0):
        x = x.astype(float)
        if self.norm:
            x = normalized(x, EPSILON, self.constants["gain"], self.constants.get("shift"))
        results = [self._exact[name](x) for name in self._names]
        if self.activation:
            results = [gates.ALONE[self.activation][1](results[0])]
        if self.down:
            results = [self._exact["d"](results[0])]
        results = [result * self.scale + residual for result in results]
        if self.output_norm:
            return [normalized(results[0], 0.25, *map(self.constants.get, ("z_gain", "z_shift")))]
        return results


def normalized(x, epsilon, gain, shift):
    x = x if shift is None else x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * gain + (
        0 if shift is None else shift
    )


def layers(residual=None, sizes=SIZES, **weights):
    """Returns a Hypothesis strategy for Linears and ungated MLPs. Each argument is a strategy."""
    shared = {"depth": SIZES, "norm": st.sampled_from(["", *NORMS]), "biased": st.booleans()}
    shared |= {"exact_in": st.sampled_from(STORAGE), **weights}
    one = {"widths": st.tuples(sizes), "residual": st.booleans() if residual is None else residual}
    activation, scale = st.sampled_from(list(ACTIVATIONS)), st.sampled_from([1.0, -0.125])
    return st.one_of(
        st.builds(Layer, scale=scale, **one, **shared),
        st.builds(Layer, activation=activation, **one, **shared),
        st.builds(Layer, widths=st.lists(sizes, min_size=2, max_size=3), **shared),
        st.builds(Layer, activation=activation, down=sizes, scale=scale, **one, **shared),
    )


def embedding_model(form, count=70, depth=24, *, exact_in="bfloat16", changed=False, **options):
    """Builds an embedding, perhaps with an output head that has the same table.

    `form` is "alone", or says how the head gets the table: "transposed", "gemm", "genai" or
    "copied".
    """
    dtype = options.get("dtype", "float32")
    table = np.random.default_rng(0).standard_normal((count, depth)).astype(exact_in).astype(dtype)
    body, constants = {
        "alone": ("", {"table": table}),
        "transposed": ("w = Transpose(table) y = MatMul(z, w)", {"table": table}),
        "gemm": ("y = Gemm<transB=1>(z, table)", {"table": table}),
        "genai": ("y = MatMul(z, w)", {"w": table.T.copy()}),
        "copied": ("y = MatMul(z, w)", {"table": table, "w": table.T + np.asarray(changed, dtype)}),
    }[form]
    lookup = ("table = Transpose(w) " if form == "genai" else "") + "x = Gather(table, i) "
    outputs = f"T[N,{depth}] x" + (f", T[N,{count}] y" if body else "")
    signature = f"(int64[N] i) => ({outputs})"
    return models.parse(signature, lookup + (body and f"z = Neg(x) {body}"), constants, **options)


def quantized_embedding(count=70, depth=64, **options):
    """Builds a quantized head whose bytes are also an embedding table, as genai's builder does."""
    layer = Layer(depth=depth, widths=(count,), **{"block_size": 32, **options})
    zeros = ", a_zeros" if layer.zero_points else ""
    lookup = "table = Reshape(a_weight, shape) e = com.microsoft.GatherBlockQuantized"
    lookup += (
        f"<block_size={layer.block_size}, bits={layer.bits}>(table, i, a_scales{zeros}) x = Neg(e) "
    )
    layer.constants["shape"] = [count, depth * layer.bits // 8]
    layer.body = lookup + layer.body
    layer.signature = f"(int64[N] i) => (T[N,{depth}] e, T[N,{count}] a)"
    return layer
