"""CausalConvWithState in each of its layouts, with its results in float64."""

from dataclasses import dataclass

import numpy as np
from onnx import helper
from support import contrib


@dataclass(frozen=True)
class Causal:
    channels: int = 40
    taps: int = 4
    dilation: int = 1
    activation: str = "silu"
    biased: bool = True
    has_past: bool = True
    channels_last: int = 0
    is_transposed: bool = False  # whether it stands between two Transposes
    dtype: str = "float32"

    @property
    def constants(self):
        random = np.random.default_rng(0)
        shapes = {"weights": (self.channels, 1, self.taps)} | (
            {"bias": self.channels} if self.biased else {}
        )
        return {
            name: random.standard_normal(shape).astype(self.dtype) for name, shape in shapes.items()
        }

    def model(self):
        x, y = ("in", "out") if self.is_transposed else "xy"
        inputs = [x, "weights", "bias" * self.biased, "past" * self.has_past]
        stated = {
            "activation": self.activation,
            "dilation": self.dilation,
            "channels_last": self.channels_last,
        }
        state = "present" if self.has_past else "state"
        nodes = [contrib.node("CausalConvWithState", inputs, [y, state], ndim=1, **stated)]
        if self.is_transposed:
            before, after = (
                helper.make_node("Transpose", [a], [b], perm=[0, 2, 1])
                for a, b in (("x", x), (y, "y"))
            )
            nodes = [before, *nodes, after]
        model = contrib.model(nodes, self.feeds(1), {"y": 3, state: 3}, self.constants, ["past"])
        if self.channels_last == self.is_transposed:
            model.graph.input[0].type.tensor_type.shape.dim[2].Clear()
        return model

    def _ordered(self, array, name):
        """Changes between [batch, token, channel] and the order in which the model has it."""
        is_last = self.channels_last != (self.is_transposed and name == "x")
        return array if is_last else np.ascontiguousarray(array.swapaxes(1, 2))

    def feeds(self, tokens, batch=2):
        random = np.random.default_rng(tokens)
        lengths = {"x": tokens} | (
            {"past": (self.taps - 1) * self.dilation} if self.has_past else {}
        )
        return {
            name: self._ordered(
                random.standard_normal((batch, length, self.channels)), name
            ).astype(self.dtype)
            for name, length in lengths.items()
        }

    def exact(self, feeds):
        x, reach = self._ordered(feeds["x"], "x").astype(float), (self.taps - 1) * self.dilation
        past = (
            self._ordered(feeds["past"], "past")
            if self.has_past
            else np.zeros((len(x), reach, self.channels))
        )
        whole, y = np.concatenate([past, x], axis=1), np.zeros_like(x)
        for token in range(x.shape[1]):
            window = whole[:, token : token + reach + 1 : self.dilation]
            y[:, token] = (window * self.constants["weights"][:, 0].T).sum(1) + self.constants.get(
                "bias", 0
            )
        y = y if self.activation == "none" else y * contrib.sigmoid(y)
        return [self._ordered(y, "x"), self._ordered(whole[:, -reach:], "past")]
