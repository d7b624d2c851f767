"""Measures the time and the peak memory that optimizing takes, with its checks.

publish.py measures real models. As a script, this measures the hard cases: inline weights, a file
larger than the address space, the models in tests/faults/, and very long graphs.

With external data, the peak follows the largest site. A float output head is read in strips, while
a quantized one takes as much memory as it would in float32.
"""

from __future__ import annotations

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import chains
import harness
import numpy as np
import onnx
from whole_models import MODELS

import glufuse

GB = 10**9
TITLES = ["Model", "Size", "Time", "Peak memory"]
FAULTS = Path(__file__).parents[1] / "tests/faults"
# This runs the command line and then prints its peak memory. It does not use getrusage, which would
# also count the parent's memory from before the fork.
MEASURED = """
import atexit, re, sys
from glufuse.cli import main
peak = lambda: re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
atexit.register(lambda: print(peak(), file=sys.stderr))
main()
"""


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))


def run(source: Path, out: Path, *flags: str, max_bytes: int | None = None) -> harness.Result:
    """Runs `glufuse optimize` in a new process, whose address space may be limited."""

    def limit() -> None:
        if max_bytes:
            resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))

    command = [sys.executable, "-c", MEASURED, "optimize", *flags, source, out]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise RuntimeError(done.stderr)
    peak = 1024 * int(done.stderr.split()[-1])
    return {"file_bytes": size_of(source), "seconds": seconds, "peak_bytes": peak}


def measure(name: str, root: Path) -> harness.Result:
    """Optimizes one of the exported models with the default options."""
    with tempfile.TemporaryDirectory() as folder:
        return run(harness.model_path(root, name), Path(folder, "out.onnx"))


def _cells(result: harness.Result) -> tuple[str, str, str]:
    size, peak = (harness.megabytes(result[key]) for key in ("file_bytes", "peak_bytes"))
    return size, f"{result['seconds']:.1f} s", peak


def table(results: Mapping[str, harness.Result]) -> str:
    rows = [(MODELS[name].title, *_cells(result)) for name, result in results.items()]
    return harness.table(TITLES, rows)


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
    """Writes a stack of 4096x14336 MLPs, with float32 weights that no 16-bit type can hold."""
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
    parser.add_argument("folder", type=Path, help=harness.FOLDER_HELP)
    source = harness.model_path(parser.parse_args().folder, "smollm2")
    harness.header(*TITLES)
    with tempfile.TemporaryDirectory(dir=os.curdir) as name:
        folder, out = Path(name), Path(name, "out.onnx")
        harness.row("SmolLM2-135M, external data", *_cells(run(source, out, "--everywhere")))
        onnx.save(onnx.load(source), folder / "inline.onnx")
        inline = run(folder / "inline.onnx", out, "--everywhere")
        harness.row("SmolLM2-135M, inline weights", *_cells(inline))
        write_huge(folder / "huge.onnx", 5 * GB)
        huge = run(folder / "huge.onnx", out, "--everywhere", max_bytes=2 * GB)
        harness.row("4096x14336 MLPs, address space capped at 2 GB", *_cells(huge))
        faults = [run(path, out, "--everywhere") for path in sorted(FAULTS.glob("*.onnxtxt"))]
        worst = {key: max(result[key] for result in faults) for key in faults[0]}
        harness.row("The worst of `tests/faults/`", *_cells(worst))
        measure_scaling(folder)


if __name__ == "__main__":
    main()
