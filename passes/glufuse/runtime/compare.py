"""Two whole models side by side: whether they agree, and which is faster."""

from __future__ import annotations

import contextlib
import functools
import math
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from glufuse import files, ops
from glufuse.errors import GlufuseError, first_line
from glufuse.report import Progress
from glufuse.runtime import library, timing
from glufuse.runtime.inputs import make_inputs, with_real_cache
from glufuse.shapes.known import Array

_FLOAT32_TOLERANCE = 1e-4
_16_BIT_TOLERANCES = {ops.FLOAT16: 1e-2, ops.BFLOAT16: 5e-2}
# A value that rounds to the next 8-bit step in one layer moves every layer after it.
_INTEGER_TOLERANCE = 0.15
_INT16_TOLERANCE = 1e-2


@dataclass(frozen=True)
class OutputDifference:
    name: str
    error: float  # relative to the largest value of the first model's output
    tolerance: float
    passed: bool


@dataclass(frozen=True)
class Footprint:
    load_seconds: float
    resident_bytes: int


def verify(
    a: Path,
    b: Path,
    given: Path | None,
    dims: Mapping[str, int],
    seed: int,
    tolerance: float | None,
) -> list[OutputDifference]:
    models = files.load(a).model, files.load(b).model
    feeds = make_inputs(models[0], given, dims, seed)
    names, other_names = ([value.name or "" for value in model.graph.outputs] for model in models)
    if unshared := sorted(set(names) ^ set(other_names)):
        raise GlufuseError(f"only one of the models has the output '{unshared[0]}'")
    limit = (
        max(_default_tolerance(models[0]), *map(_fused_tolerance, models))
        if tolerance is None
        else tolerance
    )
    run = _open(a, 0)
    if given is None:
        feeds = with_real_cache(models[0], feeds, run)
    del models
    expected = run(feeds)
    del run
    actual = _open(b, 0)(feeds)
    differences = []
    for name in names:
        error = _difference(actual[name], expected[name])
        is_exact = isinstance(expected[name], np.ndarray) and expected[name].dtype.kind != "f"
        own = 0.0 if is_exact and tolerance is None else limit
        differences.append(OutputDifference(name, error, own, error <= own))
    return differences


def _default_tolerance(model: ir.Model) -> float:
    """By the narrowest arithmetic in the model, whatever the type of its outputs."""
    if any(node.attributes.get_int("accuracy_level") == 4 for node in model.graph.all_nodes()):
        return _INTEGER_TOLERANCE
    values = (*model.graph.inputs, *model.graph.outputs, *model.graph.initializers.values())
    found = (limit for t, limit in _16_BIT_TOLERANCES.items() if any(v.dtype == t for v in values))
    return max(found, default=_FLOAT32_TOLERANCE)


def _fused_tolerance(model: ir.Model) -> float:
    """For the arithmetic that a fused node states, and its original does not."""
    fused = [node for node in model.graph.all_nodes() if node.domain == ops.DOMAIN]
    if any(
        node.attributes.get_int("accuracy_level") and "quantizes_rows" in node.attributes
        for node in fused
    ):
        return _INTEGER_TOLERANCE
    return _INT16_TOLERANCE if any("I16" in node.op_type for node in fused) else 0


def _difference(actual: Any, expected: Any) -> float:
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return max(map(_difference, actual, expected), default=0.0)
    if isinstance(expected, dict) and isinstance(actual, dict) and actual.keys() == expected.keys():
        return _difference(*(np.array([d[key] for key in expected]) for d in (actual, expected)))
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return 0.0 if actual is expected else math.inf
    if actual.dtype != expected.dtype or expected.dtype.kind in "OSU":
        return (
            0.0 if actual.dtype == expected.dtype and np.array_equal(actual, expected) else math.inf
        )
    return relative_error(actual, expected)


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference, as a share of the largest finite expected value."""
    if actual.shape != expected.shape:
        return math.inf
    differs = (actual != expected) & ((actual == actual) | (expected == expected))
    if not differs.any():
        return 0.0
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    with np.errstate(all="ignore"):
        error = float(np.abs(actual - expected)[differs].max() / largest)
    # Integers beyond 2^53 can differ and still be one float.
    return math.inf if np.isnan(error) else max(error, float(np.finfo(np.float64).eps))


@contextlib.contextmanager
def _running(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise GlufuseError(f"ONNX Runtime cannot run '{path}': {first_line(error)}") from error


def _open(path: Path, threads: int) -> Callable[[Mapping[str, Array]], dict[str, Any]]:
    """A function that runs the model, and gives its outputs by name."""
    with _running(path):
        session = library.open_session(path, library.session_options(plugin=True, threads=threads))
    names = [output.name for output in session.get_outputs()]

    def run(feeds: Mapping[str, Array]) -> dict[str, Any]:
        with _running(path):
            return dict(zip(names, library.run(session, feeds), strict=True))

    return run


def bench(
    paths: Sequence[Path],
    given: Path | None,
    dims: Mapping[str, int],
    threads: int,
    seconds: float,
    progress: Progress,
) -> tuple[timing.Comparison, list[Footprint]]:
    progress("Loading", 0, 0)
    first, _ = (files.load(path).model for path in paths)
    feeds = make_inputs(first, given, dims, 0)
    del first, _
    a, b = (functools.partial(_open(path, threads), feeds) for path in paths)
    comparison = timing.compare(a, b, seconds, progress)
    del a, b
    progress("Measuring memory", 0, 0)
    return comparison, [footprint(path, feeds, threads) for path in paths]


def footprint(
    path: Path, feeds: Mapping[str, Array], threads: int, *, plugin: bool = True
) -> Footprint:
    """Load and run a model in a process of its own, where nothing else counts toward its memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_footprint, path, feeds, threads, plugin).result()


def _measure_footprint(
    path: Path, feeds: Mapping[str, Array], threads: int, plugin: bool
) -> Footprint:
    start = time.perf_counter()
    session = library.open_session(path, library.session_options(plugin=plugin, threads=threads))
    loaded = time.perf_counter() - start
    library.run(session, feeds)
    if sys.platform != "linux":
        return Footprint(loaded, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return Footprint(loaded, pages * os.sysconf("SC_PAGE_SIZE"))
