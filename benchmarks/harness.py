"""What the benchmarks share: sessions, the machine's limits, and Markdown tables."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx

import glufuse
from glufuse import library
from glufuse.compare import bench, timing
from glufuse.graph.shapes.known import Array

THREADS = int(os.environ.get("THREADS", "2"))
SECONDS = float(os.environ.get("BENCH_SECONDS", "3"))
ROOT = Path(__file__).resolve().parent.parent

Feeds = Mapping[str, Array]


class Limits(NamedTuple):
    bytes_per_second: float
    float_operations: float
    integer_operations: float


def measure_limits() -> Limits:
    features = subprocess.check_output(["c++", "-march=native", "-dM", "-E", "-xc++", os.devnull])
    known = {b"__AVX512BW__": "avx512", b"__AVX2__": "avx2", b"__ARM_NEON": "neon"}
    header = next((name for macro, name in known.items() if macro in features), "portable")
    with tempfile.TemporaryDirectory() as folder:
        program, plugin = f"{folder}/limits", ROOT / "plugin"
        flags = ["-O3", "-std=c++17", "-march=native", "-pthread", f"-I{plugin}"]
        flags.append(f'-DGLUFUSE_ISA_HEADER="kernels/isa/{header}.h"')
        subprocess.run(["c++", *flags, plugin / "testing/limits.cc", "-o", program], check=True)
        return Limits(*map(float, subprocess.check_output([program, str(THREADS)]).split()))


def session(path: Path, *, plugin: bool) -> Any:
    return library.open_session(path, library.session_options(plugin=plugin, threads=THREADS))


def runner(opened: Any, feeds: Feeds) -> Callable[[], object]:
    return lambda: opened.run(None, feeds)


def bound_runner(opened: Any, feeds: Feeds, total_length: int) -> Callable[[], object]:
    """With each past and present cache tensor in one buffer, as onnxruntime-genai binds them."""
    caches = (name for name in feeds if name.startswith("past_key_values"))
    shared = {name: name.replace("past_key_values", "present") for name in caches}
    return bench.bound_runner(opened, dict(feeds), shared, total_length)


def openvino_runner(path: Path, *, in_float32: bool = True) -> Callable[[Feeds], Callable[[], Any]]:
    """By default OpenVINO computes in bfloat16, on a processor that has it."""
    import openvino

    settings: dict[str, object] = {"INFERENCE_NUM_THREADS": THREADS}
    if in_float32:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feeds: lambda: request.infer(feeds, share_inputs=True, share_outputs=True)


@contextlib.contextmanager
def optimized(source: Path | onnx.ModelProto, **options: Any) -> Iterator[tuple[Path, Path]]:
    """The model as a file, and its optimized copy."""
    with tempfile.TemporaryDirectory() as folder:
        if not isinstance(source, Path):
            onnx.save(source, f"{folder}/stock.onnx", save_as_external_data=True)
            source = Path(folder, "stock.onnx")
        fused = Path(folder, "fused.onnx")
        report = glufuse.optimize(source, fused, **options)
        if not report.sites and not report.left_alone:
            raise RuntimeError(f"no site was found in {source}")
        if report.warnings:
            raise RuntimeError(report.warnings[0])
        yield source, fused


def compare(a: Callable[[], object], b: Callable[[], object]) -> timing.Comparison:
    return timing.compare(a, b, SECONDS)


def ratio(comparison: timing.Comparison) -> str:
    return f"**{comparison.speedup:.2f}x** ({comparison.low:.2f}-{comparison.high:.2f})"


def duration(seconds: float) -> str:
    if seconds >= 10:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.4g} ms"


def times(comparison: timing.Comparison) -> tuple[str, str, str]:
    return duration(comparison.a_seconds), duration(comparison.b_seconds), ratio(comparison)


def header(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
