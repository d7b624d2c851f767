"""GatedRMSNorm, with its result in float64."""

from dataclasses import dataclass

import numpy as np
from support import contrib


@dataclass(frozen=True)
class GatedNorm:
    size: int = 24
    groups: int = 3
    activation: str = "silu"
    dtype: str = "float32"

    @property
    def scale(self):
        return np.random.default_rng(0).standard_normal(self.size).astype(self.dtype)

    def model(self):
        norm = contrib.node(
            "GatedRMSNorm", ["x", "scale", "gate"], ["y"], epsilon=1e-3, activation=self.activation
        )
        return contrib.model([norm], self.feeds(1), {"y": 2}, {"scale": self.scale})

    def feeds(self, rows):
        random, shape = np.random.default_rng(rows), (rows, self.groups * self.size)
        x = random.standard_normal(shape) * 10.0 ** random.integers(-3, 3, (rows, 1))
        return {
            "x": x.astype(self.dtype),
            "gate": (4 * random.standard_normal(shape)).astype(self.dtype),
        }

    def exact(self, feeds):
        x, gate = feeds["x"].astype(float).reshape(-1, self.size), feeds["gate"].astype(float)
        x = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-3) * self.scale
        return (
            x.reshape(gate.shape)
            * contrib.sigmoid(gate)
            * (gate if self.activation == "silu" else 1)
        )
