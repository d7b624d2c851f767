"""Simulates one decoder layer on many workers, from the time that each of its tasks takes on one.

The test host runs each fused node on one thread, and times its tasks and the work between them.
Each task of a parallel step then goes to the first worker that is free, as in ONNX Runtime's pool.
The simulation ignores memory bandwidth, traffic between caches, and the time to wake a thread. It
shows only whether the work is divided finely enough, and not how fast a large machine would be.
"""

from __future__ import annotations

import argparse
import heapq
import math
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import harness
import numpy as np
import onnx
from onnx import numpy_helper

from glufuse import library

sys.path.append(str(harness.ROOT / "tests"))

from support import driver

WORKERS = (4, 8, 16, 64)
_BLOCK_SIZE = 32


class Layer(NamedTuple):
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int


class Phase(NamedTuple):
    tokens: int
    cached: int
    runs: int


# These are the sizes of Llama 3.2 1B and Llama 3.1 8B.
LAYERS = {"1B": Layer(2048, 8192, 32, 8, 64), "8B": Layer(4096, 14336, 32, 8, 128)}
PHASES = {
    "decode after 64": Phase(1, 64, 30),
    "decode after 2,000": Phase(1, 2000, 30),
    "prefill 128": Phase(128, 0, 5),
    "prefill 1,024": Phase(1024, 0, 3),
}


def build(layer: Layer, level: int) -> onnx.ModelProto:
    """Returns a layer with 4-bit weights, as genai's builder writes it."""
    random = np.random.default_rng(0)
    queries, keys = layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim
    angles = random.random((4096, layer.head_dim // 2), np.float32)
    weights = {"gain": np.ones(layer.width, "f"), "cos": np.cos(angles), "sin": np.sin(angles)}

    def product(name: str, x: str, K: int, N: int) -> str:
        blocks = K // _BLOCK_SIZE
        weights[f"{name}_codes"] = random.integers(0, 256, (N, blocks, _BLOCK_SIZE // 2), np.uint8)
        weights[f"{name}_scales"] = (random.random((N, blocks), "f") - 0.5) / math.sqrt(K)
        sizes = f"K={K}, N={N}, bits=4, block_size={_BLOCK_SIZE}, accuracy_level={level}"
        return f"{name} = com.microsoft.MatMulNBits<{sizes}>({x}, {name}_codes, {name}_scales)"

    cache = f"float[1, {layer.kv_heads}, positions, {layer.head_dim}]"
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        layer (float[1, tokens, {layer.width}] x, {cache} keys, {cache} values,
               int32[1] last, int32 total) => (float[] y, float[] new_keys, float[] new_values) {{
            a = SimplifiedLayerNormalization(x, gain)
            {product("qkv", "a", layer.width, queries + 2 * keys)}
            attended, new_keys, new_values = com.microsoft.GroupQueryAttention
                <num_heads={layer.heads}, kv_num_heads={layer.kv_heads}, do_rotary=1>
                (qkv, "", "", keys, values, last, total, cos, sin)
            {product("out", "attended", queries, layer.width)}
            middle = Add(x, out)
            b = SimplifiedLayerNormalization(middle, gain)
            {product("gate", "b", layer.width, layer.hidden)}
            {product("up", "b", layer.width, layer.hidden)}
            sigmoid = Sigmoid(gate)
            swish = Mul(gate, sigmoid)
            hidden = Mul(swish, up)
            {product("down", "hidden", layer.hidden, layer.width)}
            y = Add(middle, down)
        }}""")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def time_tasks(fused: onnx.ModelProto, layer: Layer, phase: Phase) -> list[driver.Times]:
    """Runs the layer's nodes one after another in the test host, and returns the times of each."""
    random, total = np.random.default_rng(0), phase.cached + phase.tokens
    cache = random.standard_normal((1, layer.kv_heads, total, layer.head_dim), np.float32)
    values = {"keys": cache, "values": cache, "last": np.int32([total - 1])}
    values["total"] = np.array(total, np.int32)
    values["x"] = random.standard_normal((1, phase.tokens, layer.width), np.float32)
    values |= {tensor.name: numpy_helper.to_array(tensor) for tensor in fused.graph.initializer}
    host, times = driver.Driver(library.instruction_set()), []
    for node in fused.graph.node:
        if node.domain != "glufuse":
            raise RuntimeError(f"a {node.op_type} was not fused")
        result = host.run_node(node, [values[name] for name in node.input], timed_runs=phase.runs)
        values.update(zip(node.output, result.outputs, strict=True))
        times.append(result.times)
    return times


def seconds_on(workers: int, times: Sequence[driver.Times]) -> float:
    total = 0.0
    for node in times:
        total += node.serial
        for tasks in node.steps:
            ends = [0.0] * workers
            for seconds in tasks:
                heapq.heapreplace(ends, ends[0] + seconds)
            total += max(ends)
    return total


def busy(times: Sequence[driver.Times]) -> list[float]:
    """Returns the share of the time that the workers are busy, for each number in WORKERS."""
    return [seconds_on(1, times) / (count * seconds_on(count, times)) for count in WORKERS]


def measure(name: str, level: int = 4, *, prints_nodes: bool = False) -> harness.Result:
    results = {}
    with harness.optimized(build(LAYERS[name], level)) as (_, path):
        fused = onnx.load(path)
    for title, phase in PHASES.items():
        times = time_tasks(fused, LAYERS[name], phase)
        results[title] = {"seconds": seconds_on(1, times), "busy": busy(times)}
        for node, own in zip(fused.graph.node, times, strict=True):
            if prints_nodes:
                shares = ", ".join(f"{share:.0%}" for share in busy([own]))
                whole, serial = seconds_on(1, [own]), harness.duration(own.serial)
                print(f"{name}, {title}, {node.op_type}: {harness.duration(whole)}, ", end="")
                print(f"{serial} serial, tasks {list(map(len, own.steps))}, busy {shares}")
    return results


def table(results: Mapping[str, harness.Result]) -> str:
    rows = []
    for name, phases in results.items():
        for index, (title, result) in enumerate(phases.items()):
            shares = (f"{share:.0%}" for share in result["busy"])
            rows.append([name * (index == 0), title, harness.duration(result["seconds"]), *shares])
    titles = ["Layer", "Workload", "On one thread", *(f"{count} workers" for count in WORKERS)]
    return harness.table(titles, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--level", type=int, default=4, help="accuracy_level of the weights")
    parser.add_argument("--nodes", action="store_true", help="also print each node's figures")
    options = parser.parse_args()
    results = {
        name: measure(name, options.level, prints_nodes=options.nodes) for name in options.layers
    }
    print(table(results))


if __name__ == "__main__":
    main()
