"""Builds a group normalization in each spelling, and its result in float64."""

import functools
from dataclasses import dataclass

import numpy as np
from families.convolution.convolutions import ACTIVATIONS, NUMBERS
from support import models

EPSILON = 1e-3
_STATED = f"epsilon={EPSILON}"
_MICROSOFT = f"groups=GROUPS, activation=0, {_STATED}"
# Each text turns x into a, and comes with its opset.
SPELLINGS = {
    "PyTorch": (
        f"g = Reshape(x, grouped) n = InstanceNormalization<{_STATED}>(g, ones, zeros) z = Shape(x)"
        " r = Reshape(n, z) m = Mul(r, scales) a = Add(m, shifts)",
        11,
    ),
    "opset 18": (f"a = GroupNormalization<num_groups=GROUPS, {_STATED}>(x, few, less)", 18),
    "opset 21": (f"a = GroupNormalization<num_groups=GROUPS, {_STATED}>(x, gamma, beta)", 21),
    "Microsoft": (
        f"a = com.microsoft.GroupNorm<{_MICROSOFT}, channels_last=0>(x, gamma, beta)",
        20,
    ),
}


def exact(x, groups, gamma, beta):
    grouped = x.astype(np.float64).reshape(len(x), groups, -1)
    centered = grouped - grouped.mean(2, keepdims=True)
    normal = centered / np.sqrt((centered**2).mean(2, keepdims=True) + np.float32(EPSILON))
    column = (-1, *[1] * (x.ndim - 2))
    return normal.reshape(x.shape) * gamma.reshape(column) + beta.reshape(column)


@dataclass(frozen=True)
class Norm:
    channels: int = 24
    groups: int = 4
    activation: str = "Swish"
    spelling: str = "PyTorch"
    rank: int = 4

    @functools.cached_property
    def constants(self):
        gamma, beta = np.random.default_rng(0).standard_normal((2, self.channels), "f4")
        width, column = self.channels // self.groups, (-1, *[1] * (self.rank - 2))
        few, less = gamma[::width].copy(), beta[::width].copy()
        if self.spelling == "opset 18":
            gamma, beta = few.repeat(width), less.repeat(width)
        constants = {"gamma": gamma, "beta": beta, "few": few, "less": less}
        constants |= {"scales": gamma.reshape(column), "shifts": beta.reshape(column)}
        constants |= {"ones": np.ones(self.groups, "f4"), "zeros": np.zeros(self.groups, "f4")}
        return constants | {"grouped": [0, self.groups, -1]}

    def model(self, after="y = Identity(t)", **more):
        text, opset = SPELLINGS[self.spelling]
        text = (
            f"{text.replace('GROUPS', str(self.groups))} {ACTIVATIONS[self.activation][0]} {after}"
        )
        known = self.constants | NUMBERS | more
        used = {name: x for name, x in known.items() if f" {name}" in text}
        shape = f"T[N,{self.channels},{','.join('HW'[: self.rank - 2])}]"
        opset = max(opset, 20) if "GELU" in self.activation or "Hard" in self.activation else opset
        return models.parse(f"({shape} x) => ({shape} y)", text, used, opset=opset)

    def exact(self, x):
        normal = exact(x, self.groups, self.constants["gamma"], self.constants["beta"])
        return ACTIVATIONS[self.activation][1](normal)
