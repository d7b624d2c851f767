"""Mixtures of experts as MoE and QMoE hold them, with their results in float64."""

import functools
from dataclasses import dataclass

import numpy as np
from support import contrib, models
from support.contrib import sigmoid

GPT_OSS = (("activation_alpha", 1.702), ("activation_beta", 1.0), ("swiglu_limit", 1.5))
_CURVES = {
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * sigmoid(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
    "identity": lambda x: x,
}


def _packed(codes, bits):
    if bits == 4:
        codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
        codes = codes[..., ::2] + 16 * codes[..., 1::2]
    return codes.astype(np.uint8)


@dataclass(frozen=True)
class Mixture:
    width: int = 64
    hidden: int = 32
    experts: int = 5
    k: int = 2
    activation: str = "swiglu"
    swiglu: tuple = ()
    bits: int = 0  # zero for MoE
    block_size: int = 0
    zero_points: bool = False
    biased: bool = False
    normalizes: int = 0
    has_router_weights: bool = False
    level: int = 0
    exact_in: str = "float32"
    dtype: str = "float32"

    @property
    def rounds(self):
        return self.block_size > 0 and (self.bits == 8 or self.level == 4)

    @functools.cached_property
    def _weights(self):
        """The stored tensors by name, and the two stacks of matrices in float64."""
        random, stored, matrices = np.random.default_rng(0), {}, []
        up = self.hidden * (2 if self.activation == "swiglu" else 1)
        for name, N, K in (("up", up, self.width), ("down", self.width, self.hidden)):
            shape = (self.experts, N, K)
            if self.biased:
                stored[f"{name}_bias"] = random.standard_normal(shape[:2]).astype(self.dtype)
            if not self.bits:
                stored[name] = (
                    (random.standard_normal(shape) / K**0.5)
                    .astype(self.exact_in)
                    .astype(self.dtype)
                )
                matrices.append(stored[name].astype(float))
                continue
            blocks, middle = (*shape[:2], K // (self.block_size or K)), 1 << self.bits - 1
            codes = random.integers(0, 2 * middle, shape)
            scales = (
                (random.uniform(1, 2, blocks) / middle / K**0.5)
                .astype(self.exact_in)
                .astype(self.dtype)
            )
            zeros = middle + random.integers(-3, 4, blocks) * self.zero_points
            by_block = codes.reshape(*blocks, -1) - zeros[..., None]
            matrices.append((by_block * scales[..., None].astype(float)).reshape(shape))
            if not self.block_size:
                scales, zeros = scales[..., 0], zeros[..., 0]
            stored |= {name: _packed(codes, self.bits), f"{name}_scales": scales}
            if self.zero_points:
                stored[f"{name}_zeros"] = _packed(zeros, self.bits)
        return stored, matrices

    @property
    def constants(self):
        return self._weights[0]

    @property
    def op(self):
        """The op's name, the names of its inputs, and its attributes."""
        attributes = {"k": self.k, "activation_type": self.activation, **dict(self.swiglu)}
        attributes |= {
            "normalize_routing_weights": self.normalizes,
            "swiglu_fusion": int(self.activation == "swiglu"),
        }
        names = ["up", "up_bias", "down", "down_bias"]
        if self.bits:
            names = [
                f"{name}{part}" for name in ("up", "down") for part in ("", "_scales", "_bias")
            ]
            names += ["", "", "", "up_zeros", "down_zeros", ""]
            attributes["expert_weight_bits"] = self.bits
            attributes |= {"block_size": self.block_size} if self.block_size else {}
            attributes |= {"accuracy_level": self.level} if self.level else {}
        inputs = ["x", "logits", *(name if name in self.constants else "" for name in names)]
        inputs += ["weights"] * self.has_router_weights
        return "QMoE" if self.bits else "MoE", inputs, attributes

    def model(self):
        op_type, inputs, attributes = self.op
        nodes = [contrib.node(op_type, inputs, ["y"], **attributes)]
        return contrib.model(nodes, self.feeds(1), {"y": 2}, self.constants)

    def feeds(self, tokens, seed=0):
        """The logits are whole numbers, so many of them tie."""
        random = np.random.default_rng(seed)
        feeds = {"x": random.standard_normal((tokens, self.width))}
        feeds["logits"] = random.integers(-2, 3, (tokens, self.experts))
        if self.has_router_weights:
            feeds["weights"] = random.uniform(0.1, 1, (tokens, self.experts))
        return {name: array.astype(self.dtype) for name, array in feeds.items()}

    def _activate(self, x):
        if self.activation != "swiglu":
            return _CURVES[self.activation](x)
        stated = dict(self.swiglu)
        limit = stated.get("swiglu_limit", np.inf)
        gate, value = np.minimum(x[::2], limit), np.clip(x[1::2], -limit, limit)
        return (
            gate
            * sigmoid(stated.get("activation_alpha", 1) * gate)
            * (value + stated.get("activation_beta", 0))
        )

    def exact(self, feeds):
        up, down = self._weights[1]
        biases = [
            self.constants.get(f"{name}_bias", np.zeros(self.experts)) for name in ("up", "down")
        ]
        y = np.zeros(feeds["x"].shape)
        for token, (x, logits) in enumerate(
            zip(feeds["x"], feeds["logits"].astype(float), strict=True)
        ):
            chosen = sorted(range(self.experts), key=lambda expert: (logits[expert], expert))[
                -self.k :
            ]
            weights = (
                feeds["weights"][token].astype(float)
                if self.has_router_weights
                else np.exp(logits) / np.exp(logits).sum()
            )
            if self.normalizes or (self.bits and not self.has_router_weights):
                weights = weights / weights[chosen].sum()
            for expert in chosen:
                hidden = self._activate(up[expert] @ x + biases[0][expert])
                y[token] += weights[expert] * (down[expert] @ hidden + biases[1][expert])
        return y

    def run(self, kernel, feeds, threads=3, **options):
        return contrib.run_kernel(kernel, models.fuse(self.model(), **options)[0], feeds, threads)


FLOAT = [
    Mixture(),
    Mixture(33, 129, swiglu=GPT_OSS, biased=True, normalizes=1, exact_in="bfloat16"),
    Mixture(129, 31, activation="gelu", biased=True, exact_in="float16"),
    Mixture(7, 1, 1, 1, activation="relu"),
    Mixture(32, 33, 3, 3, activation="silu"),
    Mixture(9, 8, 70, 8, activation="identity", normalizes=1),
]
QUANTIZED = [
    Mixture(160, 96, bits=4, block_size=32, swiglu=GPT_OSS, biased=True),
    Mixture(48, 16, bits=4, block_size=16, zero_points=True, exact_in="float16"),
    Mixture(128, 256, bits=4, block_size=128, level=4, has_router_weights=True),
    Mixture(34, 130, bits=4, zero_points=True, has_router_weights=True, normalizes=1),
    Mixture(33, 31, bits=8, zero_points=True, biased=True),
    Mixture(64, 192, bits=8, block_size=64, zero_points=True),
]
