"""Provides what the benchmarks share: sessions, timing, the machine's limits, and tables.

On a shared virtual machine, a whole model's speed-up can differ by up to 20% between two runs, and
absolute times by more. That is why every figure is a ratio of two sessions that take turns.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Timed sessions set their threads themselves. The next two variables reach the optimizer's checks,
# whose time would otherwise depend on the caller's environment. NumPy gets one thread, because its
# idle workers would spin while a session is being timed.
os.environ["ORT_INTRA_OP_NUM_THREADS"] = os.environ.setdefault("THREADS", "2")
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import onnx

import glufuse
from glufuse import library
from glufuse.compare import bench, timing
from glufuse.graph.shapes.known import Array

THREADS = int(os.environ["THREADS"])
SECONDS = float(os.environ.get("BENCH_SECONDS", "3"))
ROOT = Path(__file__).resolve().parent.parent
FOLDER_HELP = "the folder that models/export.py wrote"

Feeds = Mapping[str, Array]
# The raw result of one measurement, which holds only what JSON can store.
Result = dict[str, Any]


class Limits(NamedTuple):
    """The peak rates per second of memory reads, float32 FMAs and 8-bit dot products."""

    bytes_per_second: float
    float_operations: float
    integer_operations: float


def measure_limits() -> Limits:
    """Compiles plugin/testing/limits.cc for this processor, and runs it."""
    features = subprocess.check_output(["c++", "-march=native", "-dM", "-E", "-xc++", os.devnull])
    known = {b"__AVX512BW__": "avx512", b"__AVX2__": "avx2", b"__ARM_NEON": "neon"}
    header = next((name for macro, name in known.items() if macro in features), "portable")
    with tempfile.TemporaryDirectory() as folder:
        program, plugin = f"{folder}/limits", ROOT / "plugin"
        flags = ["-O3", "-std=c++17", "-march=native", "-pthread", f"-I{plugin}"]
        flags.append(f'-DGLUFUSE_ISA_HEADER="kernels/isa/{header}.h"')
        subprocess.run(["c++", *flags, plugin / "testing/limits.cc", "-o", program], check=True)
        return Limits(*map(float, subprocess.check_output([program, str(THREADS)]).split()))


def in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def model_path(root: Path, name: str) -> Path:
    return root / name / "model.onnx"


def session(path: Path, *, plugin: bool) -> Any:
    return library.open_session(path, library.session_options(plugin=plugin, threads=THREADS))


def runner(opened: Any, feeds: Feeds) -> Callable[[], object]:
    return lambda: opened.run(None, feeds)


def bound_runner(opened: Any, feeds: Feeds, total_length: int) -> Callable[[], object]:
    """Binds each past and present KV cache tensor to one buffer, as onnxruntime-genai does."""
    caches = (name for name in feeds if name.startswith("past_key_values"))
    shared = {name: name.replace("past_key_values", "present") for name in caches}
    return bench.bound_runner(opened, dict(feeds), shared, dict.fromkeys(shared, total_length))


def openvino_runner(path: Path, *, in_float32: bool = True) -> Callable[[Feeds], Callable[[], Any]]:
    """Compiles a model with OpenVINO, whose own default is bfloat16 where a processor has it."""
    import openvino

    settings: dict[str, object] = {"INFERENCE_NUM_THREADS": THREADS}
    if in_float32:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feeds: lambda: request.infer(feeds, share_inputs=True, share_outputs=True)


@contextlib.contextmanager
def optimized(source: Path | onnx.ModelProto, **options: Any) -> Iterator[tuple[Path, Path]]:
    """Yields the path of the original model, and that of a temporary optimized copy."""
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
    """Formats a time with three significant digits at most."""
    rounded = float(f"{seconds:.3g}")
    if rounded >= 1:
        return f"{rounded:g} s"
    return f"{rounded * 1e3:g} ms" if rounded >= 1e-3 else f"{rounded * 1e6:.0f} us"


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


def times(comparison: timing.Comparison) -> tuple[str, str, str]:
    return duration(comparison.a_seconds), duration(comparison.b_seconds), ratio(comparison)


def _line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns a Markdown table."""
    return "\n".join(map(_line, [titles, ["---"] * len(titles), *rows]))


def header(*titles: str) -> None:
    """Prints the start of a Markdown table, whose rows follow as they are measured."""
    print(f"\n{table(titles, [])}", flush=True)


def row(*cells: object) -> None:
    print(_line(cells), flush=True)
