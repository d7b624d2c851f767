"""The time and memory that optimizing takes: a real model, many nodes, and huge files."""

from __future__ import annotations

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import chains
import harness
import numpy as np
import onnx

import glufuse

GB = 10**9
FAULTS = Path(__file__).parents[1] / "tests/faults"
# The peak of this process's own memory; getrusage would count the parent's, from before the fork.
MEASURED = """
import atexit, re, sys
from glufuse.cli import main
peak = lambda: re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
atexit.register(lambda: print(peak(), file=sys.stderr))
main()
"""


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def run(source: Path, out: Path, cap: int = resource.RLIM_INFINITY) -> tuple[float, int]:
    """The command's seconds and peak bytes."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", MEASURED, "optimize", "--everywhere", source, out],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (cap, cap)),
    )
    seconds = time.perf_counter() - start
    if done.returncode:
        raise RuntimeError(done.stderr)
    return seconds, 1024 * int(done.stderr.split()[-1])


def measure(title: str, source: Path, out: Path, cap: int = resource.RLIM_INFINITY) -> None:
    (seconds, peak), size = run(source, out, cap), size_of(source)
    harness.row(
        title,
        f"{size / 1e6:,.0f} MB",
        f"{seconds:.1f} s",
        f"{peak / 1e6:,.0f} MB, {peak / size:.2f}x the file",
    )


def measure_scaling(folder: Path) -> None:
    harness.header("Chain of", "3,000 nodes", "30,000 nodes", "Ratio")
    for name in chains.STEPS:
        best = {3_000: float("inf"), 30_000: float("inf")}
        for nodes in best:
            onnx.save(chains.chain(name, nodes), folder / f"{nodes}.onnx")
        for nodes in [*best] * 3:
            start = time.perf_counter()
            glufuse.optimize(folder / f"{nodes}.onnx", folder / "out.onnx")
            best[nodes] = min(best[nodes], time.perf_counter() - start)
        few, many = best.values()
        harness.row(name, f"{few:.2f} s", f"{many:.2f} s", f"{many / few:.1f}x")


def write_huge(path: Path, total_bytes: int) -> None:
    """Float32 MLPs of 4096x14336, which no 16-bit type holds."""
    width, hidden, random = 4096, 14336, np.random.default_rng(0)
    layers = -(-total_bytes // (12 * width * hidden))
    step = "a{n} = MatMul(x{n}, g{n}) b{n} = MatMul(x{n}, u{n}) s{n} = Sigmoid(a{n})"
    step += " t{n} = Mul(a{n}, s{n}) h{n} = Mul(t{n}, b{n}) x{m} = MatMul(h{n}, d{n})"
    body = " ".join(step.format(n=n, m=n + 1) for n in range(layers))
    signature = f"(float[N,{width}] x0) => (float[N,{width}] x{layers})"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> g {signature} {{{body}}}'
    )
    with path.with_name(f"{path.name}.data").open("wb") as file:
        for name in (f"{role}{n}" for n in range(layers) for role in "gud"):
            shape = (hidden, width) if name[0] == "d" else (width, hidden)
            tensor = model.graph.initializer.add(name=name, dims=shape, data_location="EXTERNAL")
            tensor.data_type = onnx.TensorProto.FLOAT
            tensor.external_data.add(key="location", value=f"{path.name}.data")
            tensor.external_data.add(key="offset", value=str(file.tell()))
            ((random.random(shape, np.float32) - 0.5) / 32).tofile(file)
    onnx.save(model, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of models/export.py")
    source = parser.parse_args().folder / "smollm2/model.onnx"
    harness.header("Model", "Size", "Time", "Peak memory")
    with tempfile.TemporaryDirectory(dir=os.curdir) as name:
        folder = Path(name)
        measure("SmolLM2-135M, external data", source, folder / "out.onnx")
        onnx.save(onnx.load(source), folder / "inline.onnx")
        measure("SmolLM2-135M, inline weights", folder / "inline.onnx", folder / "out.onnx")
        write_huge(folder / "huge.onnx", 5 * GB)
        title = "4096x14336 MLPs, address space capped at 2 GB"
        measure(title, folder / "huge.onnx", folder / "out.onnx", 2 * GB)
        faults = [run(path, folder / "out.onnx") for path in sorted(FAULTS.glob("*.onnxtxt"))]
        seconds, peak = map(max, zip(*faults, strict=True))
        harness.row("The worst of `tests/faults/`", "", f"{seconds:.1f} s", f"{peak / 1e6:,.0f} MB")
        measure_scaling(folder)


if __name__ == "__main__":
    main()
