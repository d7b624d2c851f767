"""Packs a convolution's weights into panels, and records the nodes that unpack them.

The layout is [panel, K, column], where K runs over the taps and then over a group's channels. In a
GLU each panel has 16 columns of the gate, and then the same 16 of the value.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glufuse.families.convolution import layouts
from glufuse.fusion.site import Attribute
from glufuse.graph import ops
from glufuse.graph.body import Body
from glufuse.graph.shapes.known import Array
from glufuse.weights.layout import K_STEP, PANEL, round_up
from glufuse.weights.store import Store
from glufuse.weights.stored import Weight


@dataclass(frozen=True, eq=False)
class Filters:
    weight: Weight  # as in ONNX's Conv
    scales: Array  # a factor for each filter
    bias: Array
    # In a GLU, which half of the filters makes the gate: 0 or 1. The packed gate comes first.
    gate_half: int | None = None

    @property
    def count(self) -> int:
        return self.weight.shape[0]

    @property
    def k(self) -> int:
        """The K of the equivalent GEMM, which is the number of values in one window."""
        return self.weight.size // self.count

    @property
    def parts(self) -> int:
        return 1 if self.gate_half is None else 2

    @property
    def attributes(self) -> Mapping[str, Attribute]:
        count, channels, *sides = self.weight.shape
        shapes = {
            "filter_shape": [count, *sides, channels],
            "padded_shape": [self.parts, -1, round_up(self.k, K_STEP)],
            "filter_ends": [count // self.parts, self.k],
        }
        arrays = {name: np.array(sizes, np.int64) for name, sizes in shapes.items()}
        return {**arrays, "is_glu": self.parts - 1}

    def stored(self, store: Store) -> Mapping[str, ir.TensorProtocol]:
        is_scaled = (self.scales != 1).any()
        dtype = ops.FLOAT32 if is_scaled else self.weight.dtype
        shape = [-(-self.count // PANEL), round_up(self.k, K_STEP), PANEL]
        panels = ir.LazyTensor(lambda: ir.Tensor(self._pack(dtype), dtype), dtype, ir.Shape(shape))
        key = self.weight, self.scales.tobytes(), self.gate_half
        bias = self._gate_first(self.bias).astype(np.float32)
        return {"weights": store.shared(key, panels), "bias": store.vector(bias)}

    def _gate_first(self, array: Array) -> Array:
        return np.roll(array, self.count // 2, axis=0) if self.gate_half else array

    def _pack(self, dtype: ir.DataType) -> Array:
        rows = np.moveaxis(self.weight.read(), 1, -1).reshape(self.count, self.k)
        rows = rows.astype(dtype.numpy(), copy=False) * self.scales.astype(dtype.numpy())[:, None]
        parts = self._gate_first(rows).reshape(self.parts, -1, self.k)
        width = PANEL // self.parts
        padded = np.pad(parts, [(0, 0), (0, -parts.shape[1] % width), (0, -self.k % K_STEP)])
        panels = padded.reshape(self.parts, -1, width, padded.shape[2]).transpose(1, 3, 0, 2)
        return np.ascontiguousarray(panels).reshape(*panels.shape[:2], PANEL)

    def unpack(self, op: Body, panels: ir.Value) -> ir.Value:
        """Records the nodes that give float32 weights for ONNX's Conv.

        ONNX Runtime holds a copy of the weights for each of them while it loads, so they are few.
        """
        if self.parts == 1:
            rows = op.Transpose(panels, perm=[0, 2, 1])
        else:
            split = op.Reshape(panels, op.integers([0, 0, self.parts, -1]))
            rows = op.Transpose(split, perm=[2, 0, 3, 1])
        if self.count % PANEL or self.k % K_STEP:
            rows = op.Reshape(rows, op.parameter("padded_shape"))
            ends = op.parameter("filter_ends")
            rows = op.Slice(rows, op.integers([0, 0]), ends, op.integers([1, 2]))
        filters = op.Reshape(rows, op.parameter("filter_shape"))
        filters = op.Transpose(filters, perm=layouts.to_first(len(self.weight.shape)))
        return filters if panels.dtype == ops.FLOAT32 else op.widen(filters)
