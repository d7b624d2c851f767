"""Collects the inputs, weights and nodes of a small model."""

from __future__ import annotations

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np
import onnx
from attention_models import Case
from onnx import helper, numpy_helper

from glufuse.graph.shapes.known import Array

# Each group is one row of the table in docs/benchmarks.md, and has several kinds of model.
Groups = dict[str, dict[str, Callable[..., Case]]]


class Builder:
    """Collects a model's inputs and weights. `storage` says how its matrices are stored."""

    def __init__(self, storage: str = "float32") -> None:
        self.random, self.storage = np.random.default_rng(0), storage
        self.constants: dict[str, Array] = {}
        self.feeds: dict[str, Array] = {}
        self.inputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, array: Array, *, is_static: bool = True) -> None:
        self.feeds[name] = array
        shape = ["rows", *(array.shape[1:] if is_static else ["columns"])]
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))

    def floats(self, *shape: int) -> Array:
        return self.random.standard_normal(shape, np.float32)

    def matrix(self, k: int, n: int) -> Array:
        matrix = self.floats(k, n) / np.float32(math.sqrt(k))
        is_narrow = self.storage == "16-bit"
        return matrix.astype(ml_dtypes.bfloat16).astype(np.float32) if is_narrow else matrix

    def project(self, x: str, y: str, k: int, n: int, *, biased: bool = False) -> str:
        """Adds the weights of a K x N projection from x to y, and returns its nodes as text."""
        if biased:
            self.constants[f"{y}_bias"] = self.floats(n)
            return self.project(x, f"{y}_sums", k, n) + f" {y} = Add({y}_sums, {y}_bias) "
        if "DequantizeLinear" in self.storage:
            return self._dequantized(x, y, k, n)
        if self.storage in ("float32", "16-bit", "int16"):
            self.constants[f"{y}_weights"] = self.matrix(k, n)
            return f" {y} = MatMul({x}, {y}_weights) "
        bits, block = int(self.storage[0]), 16 if "blocks of 16" in self.storage else 32
        blocks, level = -(-k // block), 0 if "in float" in self.storage else 4
        stored = [self.random.integers(0, 256, (n, blocks, block * bits // 8), np.uint8)]
        stored.append(self.floats(n, blocks) / np.float32(2**bits * math.sqrt(k) / 4))
        if "float zero points" in self.storage:
            stored.append(8 + self.floats(n, blocks))
        elif "zero points" in self.storage:
            stored.append(self.random.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8))
        names = [f"{y}_{part}" for part in ("weights", "scales", "zeros")[: len(stored)]]
        self.constants.update(zip(names, stored, strict=True))
        sizes = f"K={k}, N={n}, bits={bits}, block_size={block}, accuracy_level={level}"
        return f" {y} = com.microsoft.MatMulNBits<{sizes}>({x}, {', '.join(names)}) "

    def _dequantized(self, x: str, y: str, k: int, n: int) -> str:
        """Stores the weights in 8 bits, with a scale for each column or one for the matrix."""
        is_transposed = "transposed" in self.storage or "Transpose" in self.storage
        codes = self.random.integers(-127, 128, (k, n), np.int8)
        self.constants[f"{y}_codes"] = codes.T if is_transposed else codes
        scales = np.abs(self.floats(n)) / np.float32(64 * math.sqrt(k))
        self.constants[f"{y}_scales"] = (
            np.array(scales[0]) if "one scale" in self.storage else scales
        )
        axis = 0 if is_transposed else 1
        matrix = f" {y}_weights = DequantizeLinear<axis={axis}>({y}_codes, {y}_scales)"
        if "Transpose" in self.storage:
            matrix += f" {y}_transposed = Transpose<perm=[1, 0]>({y}_weights)"
            return f"{matrix} {y} = MatMul({x}, {y}_transposed) "
        product = "Gemm<transB=1>" if is_transposed else "MatMul"
        return f"{matrix} {y} = {product}({x}, {y}_weights) "

    def finish(self, body: str, *outputs: str) -> Case:
        imports = '["": 20, "com.microsoft": 1]'
        text = f"<ir_version: 10, opset_import: {imports}> g () => () {{ {body} }}"
        model = onnx.parser.parse_model(text)
        model.graph.input.extend(self.inputs)
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
        model.graph.initializer.extend(
            map(numpy_helper.from_array, self.constants.values(), self.constants)
        )
        return model, self.feeds
