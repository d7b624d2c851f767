"""Write a text encoder of all-MiniLM-L6-v2's size with random weights, to try glufuse on.

python models/encoder.py encoder.onnx

It needs no download, and no package besides glufuse's own dependencies.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path

import numpy as np
import onnx

VOCABULARY, POSITIONS, LAYERS, HEADS, WIDTH, HIDDEN = 4096, 512, 6, 12, 384, 1536


class Writer:
    """Collects the nodes as text, and their weights."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self.lines: list[str] = []
        self.tensors: list[onnx.TensorProto] = []

    def op(self, op_type: str, *inputs: str) -> str:
        self.lines.append(f"v{len(self.lines)} = {op_type}({', '.join(inputs)})")
        return f"v{len(self.lines) - 1}"

    def constant(self, value: object, dtype: type = np.float32) -> str:
        name = f"w{len(self.tensors)}"
        self.tensors.append(onnx.numpy_helper.from_array(np.array(value, dtype), name))
        return name

    def weights(self, *shape: int, mean: float = 0) -> str:
        return self.constant(self._random.normal(mean, 0.04, shape))

    def linear(self, x: str, K: int, N: int) -> str:
        return self.op("Add", self.op("MatMul", x, self.weights(K, N)), self.weights(N))

    def add_and_normalize(self, x: str, residual: str) -> str:
        total = self.op("Add", x, residual)
        return self.op(
            "LayerNormalization", total, self.weights(WIDTH, mean=1), self.weights(WIDTH)
        )

    def attention(self, x: str, mask: str) -> str:
        split = self.constant([0, 0, HEADS, WIDTH // HEADS], np.int64)
        query, key, value = (
            self.op(
                f"Transpose<perm={order}>", self.op("Reshape", self.linear(x, WIDTH, WIDTH), split)
            )
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = self.op(
            "Div", self.op("MatMul", query, key), self.constant(math.sqrt(WIDTH / HEADS))
        )
        heads = self.op("MatMul", self.op("Softmax", self.op("Add", scores, mask)), value)
        tokens = self.op("Transpose<perm=[0, 2, 1, 3]>", heads)
        merged = self.op("Reshape", tokens, self.constant([0, 0, WIDTH], np.int64))
        return self.linear(merged, WIDTH, WIDTH)

    def mlp(self, x: str) -> str:
        return self.linear(self.op("Gelu", self.linear(x, WIDTH, HIDDEN)), HIDDEN, WIDTH)


def build() -> onnx.ModelProto:
    w = Writer()
    is_real = w.op("Cast<to=9>", w.op("Unsqueeze", "attention_mask", w.constant([1, 2], np.int64)))
    mask = w.op("Where", is_real, w.constant(0), w.constant(np.finfo(np.float32).min))
    length = w.op("Shape<start=1>", "input_ids")
    positions = w.op("Slice", w.weights(POSITIONS, WIDTH), w.constant([0], np.int64), length)
    x = w.add_and_normalize(w.op("Gather", w.weights(VOCABULARY, WIDTH), "input_ids"), positions)
    for _ in range(LAYERS):
        x = w.add_and_normalize(w.attention(x, mask), x)
        x = w.add_and_normalize(w.mlp(x), x)
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 20]>
        encoder (int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask)
            => (float[batch, tokens, {WIDTH}] last_hidden_state)
        {{ {" ".join(w.lines)} }}""")
    model.graph.node[-1].output[0] = "last_hidden_state"
    model.graph.initializer.extend(w.tensors)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    onnx.save(build(), parser.parse_args().path)


if __name__ == "__main__":
    main()
