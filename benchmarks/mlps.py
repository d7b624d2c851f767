"""Times stacks of gated MLPs against stock ONNX Runtime, and against the machine's limits.

The limits are measured first: read bandwidth, and the peak rates of float32 FMAs and of 8-bit dot
products. Each row gives its rate as a share of whichever limit binds it. The bandwidth changes with
the host's load, so a share can pass 100%. The integer kernel also has to apply the scales, so it
cannot reach its peak. Without VNNI it multiplies each 8-bit weight as two halves, so that no sum
saturates. On Zen 3, more prefetching does not raise the rate at which 4-bit weights are streamed.
"""

from __future__ import annotations

import argparse
import math

import harness
import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

# Even with 4-bit weights, a stack this large does not fit a 32 MB cache.
MIN_WEIGHTS = 160_000_000
# Each format maps to the bytes that one weight takes in the fused model.
FORMATS = {
    "bfloat16-exact": 2,
    "float16-exact": 2,
    "float32": 4,
    "float16 model": 2,
    "4-bit": 0.625,
    "8-bit": 1.125,
}
BITS = {"4-bit": 4, "8-bit": 8}


def build(size: tuple[int, int], layers: int, options: argparse.Namespace) -> onnx.ModelProto:
    random = np.random.default_rng(0)
    dtype = np.dtype("float16" if options.format == "float16 model" else "float32")
    nodes, weights = [], []

    def project(x: str, y: str, k: int, n: int) -> None:
        if bits := BITS.get(options.format):
            blocks = -(-k // options.block_size)
            arrays = [
                random.integers(0, 256, (n, blocks, options.block_size * bits // 8), np.uint8),
                (random.uniform(-4.8, 4.8, (n, blocks)) / 2**bits / math.sqrt(k)).astype(dtype),
            ]
            if options.zero_points:
                arrays.append(random.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8))
            names = [f"{y}.{index}" for index in range(len(arrays))]
            sizes = {"K": k, "N": n, "block_size": options.block_size}
            node = helper.make_node("MatMulNBits", [x, *names], [y], domain="com.microsoft")
            for name, value in {**sizes, "bits": bits, "accuracy_level": options.level}.items():
                node.attribute.append(helper.make_attribute(name, value))
        else:
            matrix = (random.random((k, n), np.float32) - 0.5) * (2 / math.sqrt(k))
            exact = {"bfloat16-exact": ml_dtypes.bfloat16, "float16-exact": np.float16}
            arrays, names = (
                [matrix.astype(exact.get(options.format, dtype)).astype(dtype)],
                [f"{y}.0"],
            )
            node = helper.make_node("MatMul", [x, *names], [y])
        nodes.append(node)
        weights.extend(map(numpy_helper.from_array, arrays, names))

    for n in range(layers):
        project(f"x{n}", f"gate{n}", *size)
        project(f"x{n}", f"up{n}", *size)
        nodes.append(helper.make_node("Sigmoid", [f"gate{n}"], [f"sigmoid{n}"]))
        nodes.append(helper.make_node("Mul", [f"gate{n}", f"sigmoid{n}"], [f"swish{n}"]))
        nodes.append(helper.make_node("Mul", [f"swish{n}", f"up{n}"], [f"hidden{n}"]))
        project(f"hidden{n}", f"down{n}", *size[::-1])
        # Without a residual the values would shrink to subnormals, which are slow.
        nodes.append(helper.make_node("Add", ["x0", f"down{n}"], [f"x{n + 1}"]))
    element = helper.np_dtype_to_tensor_dtype(dtype)
    x, y = (helper.make_tensor_value_info(f"x{n}", element, ["rows", size[0]]) for n in (0, layers))
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "stack", [x], [y], weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def measure(size: tuple[int, int], options: argparse.Namespace, limits: harness.Limits) -> None:
    per_layer = 3 * math.prod(size)
    layers = -(-MIN_WEIGHTS // per_layer)
    count, integer = layers * per_layer, options.format in BITS and options.level == 4
    peak = limits.integer_operations if integer else limits.float_operations
    stored = count * FORMATS[options.format]
    if bits := BITS.get(options.format):
        stored = count * (bits / 8 + (4 + bits / 8 * options.zero_points) / options.block_size)
    with harness.optimized(build(size, layers, options)) as (stock, fused):
        sessions = harness.session(stock, plugin=False), harness.session(fused, plugin=True)
        openvino = harness.openvino_runner(stock) if options.openvino else None
        for rows in options.rows:
            x = np.random.default_rng(0).standard_normal((rows, size[0]))
            feeds = {"x0": x.astype("float16" if options.format == "float16 model" else "float32")}
            baseline, ours = (harness.runner(session, feeds) for session in sessions)
            result = harness.compare(baseline, ours)
            rates = stored / result.b_seconds, 2 * count * rows / result.b_seconds
            shares = rates[0] / limits.bytes_per_second, rates[1] / peak
            bound = int(shares[1] > shares[0])
            unit = ("GB/s", "GOP/s" if integer else "GFLOP/s")[bound]
            peer = f"{harness.compare(baseline, openvino(feeds)).speedup:.2f}x" if openvino else ""
            harness.row(
                "x".join(map(str, size)),
                rows,
                harness.duration(result.a_seconds / layers),
                harness.ratio(result),
                f"{rates[bound] / 1e9:.0f} {unit}, {shares[bound]:.0%}",
                *([peer] if openvino else []),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=FORMATS)
    parser.add_argument("--sizes", nargs="+", default=["576x1536", "2048x8192", "4096x14336"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 4, 16, 128, 512, 2048])
    parser.add_argument("--level", type=int, default=4, help="accuracy_level of quantized weights")
    parser.add_argument("--block-size", type=int, default=32)
    parser.add_argument("--zero-points", action="store_true")
    parser.add_argument("--openvino", action="store_true", help="also time OpenVINO")
    options = parser.parse_args()
    limits = harness.measure_limits()
    print("Limits: {:.0f} GB/s, {:.0f} GFLOP/s, {:.0f} GOP/s".format(*(x / 1e9 for x in limits)))
    peer = ["OpenVINO"] if options.openvino else []
    harness.header("Size", "Rows", "Stock, one MLP", "Speed-up", "Rate, share of limit", *peer)
    for text in options.sizes:
        k, n = map(int, text.split("x"))
        measure((k, n), options, limits)


if __name__ == "__main__":
    main()
