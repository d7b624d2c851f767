"""ONNX Runtime's own activations, for checking the types that it has no kernels for."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from glufuse import ops
from glufuse.match.sites import Array


class _Activation(OpRun):
    op_domain = ops.MICROSOFT

    def _run(self, x: Array, bias: Array | None = None, **attributes: Any) -> tuple[Array]:
        wide = x.astype(np.float64) + (0 if bias is None else bias.astype(np.float64))
        return (np.asarray(wide * self.curve(wide, **attributes)).astype(x.dtype),)

    def curve(self, x: Array, **attributes: Any) -> Any:
        return (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


class Gelu(_Activation):
    pass


class BiasGelu(_Activation):
    pass


class FastGelu(_Activation):
    def curve(self, x: Array, **attributes: Any) -> Any:
        return (1 + np.tanh(ops.GELU_SCALE * (x + ops.GELU_CUBIC * x**3))) / 2


class QuickGelu(_Activation):
    def curve(self, x: Array, **attributes: Any) -> Any:
        return 1 / (1 + np.exp(-attributes.get("alpha", 1.702) * x))


REFERENCE_OPS: list[type[OpRun]] = [Gelu, BiasGelu, FastGelu, QuickGelu]
