"""Times single fused nodes against stock ONNX Runtime: activations, CumSum and ReduceXorSum.

Any arguments are words that a case must contain. The times include the call from Python and waking
the second thread. Float32 Swish on the largest shape is bound by memory, as is the QuickGelu that
it replaces.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import harness
import numpy as np
import onnx

TYPES = {"float32": "float", "float16": "float16", "int16": "int16"}
BODIES = {
    "Swish": "s = Sigmoid(a) y = Mul(a, s)",
    "SwiGLU": "s = Sigmoid(a) t = Mul(a, s) y = Mul(t, b)",
    "GeGLU, erf": "t = Gelu(a) y = Mul(t, b)",
    "GeGLU, tanh": 't = Gelu<approximate="tanh">(a) y = Mul(t, b)',
    "ReGLU": "t = Relu(a) y = Mul(t, b)",
    "Mul": "y = Mul(a, b)",
    "CumSum, last axis": "axis = Constant<value_int=1>() y = CumSum(a, axis)",
    "CumSum, first axis": "axis = Constant<value_int=0>() y = CumSum(a, axis)",
    "ReduceXorSum, int32": "x = BitwiseXor(a, b) w = Cast<to=6>(x) y = ReduceSum<keepdims=0>(w)",
    "ReduceXorSum, int64": "x = BitwiseXor(a, b) w = Cast<to=7>(x) y = ReduceSum<keepdims=0>(w)",
}
SHAPES = [(1, 11008), (128, 1536), (512, 11008)]
CASES = [
    *(
        (name, dtype, shape)
        for dtype, names in [
            ("float32", ["SwiGLU", "GeGLU, erf", "GeGLU, tanh", "Swish", "ReGLU"]),
            ("float16", ["SwiGLU"]),
        ]
        for name in names
        for shape in SHAPES
    ),
    *((name, "float16", SHAPES[0]) for name in ("GeGLU, erf", "Swish", "ReGLU")),
    *(
        (f"CumSum, {axis} axis", dtype, (1024, 2048))
        for axis in ("last", "first")
        for dtype in ("float32", "float16")
    ),
    *((f"ReduceXorSum, {total}", "int16", (1024, 2048)) for total in ("int32", "int64")),
]


def build(name: str, dtype: str, shape: tuple[int, ...]) -> onnx.ModelProto:
    tensor = f"{TYPES[dtype]}[{','.join(map(str, shape))}]"
    inputs = f"{tensor} a" + (f", {tensor} b" if ", b)" in BODIES[name] else "")
    output = name.split()[-1] if dtype == "int16" else tensor
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> g ({inputs}) => ({output} y) {{{BODIES[name]}}}'
    )


def measure(name: str, dtype: str, shape: tuple[int, ...]) -> None:
    model, random = build(name, dtype, shape), np.random.default_rng(0)
    scale = 1000 if dtype == "int16" else 1
    feeds = {
        x.name: (scale * random.standard_normal(shape)).astype(dtype) for x in model.graph.input
    }
    with harness.optimized(model) as (stock, fused):
        ours = harness.runner(harness.session(fused, plugin=True), feeds)
        result = harness.compare(harness.runner(harness.session(stock, plugin=False), feeds), ours)
    harness.row(name, dtype, list(shape), *harness.times(result))
    if (name, dtype) == ("ReGLU", "float32"):
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(build("Mul", dtype, shape), path := Path(folder, "mul.onnx"))
            bare = harness.runner(harness.session(path, plugin=False), feeds)
        result = harness.compare(bare, ours)
        harness.row("ReGLU against a bare Mul", dtype, list(shape), *harness.times(result))


def main() -> None:
    harness.header("Node", "Type", "Shape", "Stock", "glufuse", "Speed-up")
    for case in CASES:
        if all(word in str(case) for word in sys.argv[1:]):
            measure(*case)


if __name__ == "__main__":
    main()
