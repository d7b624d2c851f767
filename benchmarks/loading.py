"""Measures how long a session takes to load: with the library, without it, and from a cache."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import harness
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from whole_models import MODELS

import glufuse
from glufuse import library

RELU, CHAIN = "one Relu", "chain"
CACHED_MODELS = ["smollm2-genai-int4", "modernbert", "yolov8n"]
_HEADER = '<ir_version: 10, opset_import: ["": 21]>'
_CHAIN_WIDTH = 64


def _load_in_turn(variants: Mapping[str, tuple[bytes, bool]], rounds: int) -> dict[str, float]:
    """Returns the median seconds of each variant, which is a model and whether it has the library.

    Making the options is timed too, because that is where the library is registered.
    """
    times: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(rounds):
        for name, (model, plugin) in variants.items():
            start = time.perf_counter()
            options = library.session_options(plugin=plugin, threads=harness.THREADS)
            session = library.open_session(model, options)
            times[name].append(time.perf_counter() - start)
            del session, options
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def measure_relu(rounds: int = 51) -> harness.Result:
    """Loads a model with nothing to fuse, which shows the fixed cost of registering the library."""
    text = f"{_HEADER} g (float[1] x) => (float[1] y) {{ y = Relu(x) }}"
    model = onnx.parser.parse_model(text).SerializeToString()
    variants = {"stock": (model, False), "library": (model, True)}
    return harness.in_fresh_process(_load_in_turn, variants, rounds)


def _chain(sites: int) -> onnx.ModelProto:
    step = "p{n} = MatMul(x{n}, w{n}) s{n} = Add(p{n}, b{n}) t{n} = Tanh(s{n})"
    step += " x{m} = Add(t{n}, x{n})"
    body = " ".join(step.format(n=n, m=n + 1) for n in range(sites))
    signature = f"(float[N,{_CHAIN_WIDTH}] x0) => (float[N,{_CHAIN_WIDTH}] x{sites})"
    model = onnx.parser.parse_model(f"{_HEADER} g {signature} {{ {body} }}")
    random = np.random.default_rng(0)
    for n in range(sites):
        for name, shape in ((f"w{n}", (_CHAIN_WIDTH, _CHAIN_WIDTH)), (f"b{n}", (_CHAIN_WIDTH,))):
            array = random.standard_normal(shape, np.float32) / 8
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def measure_chain(sites: int = 1000, rounds: int = 3) -> harness.Result:
    """Loads a long chain of small projections, which shows what each fused node costs."""
    model = _chain(sites)
    stock = model.SerializeToString()
    # By default, projections as small as these would be left alone.
    result = glufuse.FusePass(everywhere=True)(ir.from_proto(model))
    if len(result.report.sites) != sites:
        raise RuntimeError(f"{len(result.report.sites)} sites were fused instead of {sites}")
    fused = ir.to_proto(result.model).SerializeToString()
    variants = {"stock": (stock, False), "library": (fused, True), "fallback": (fused, False)}
    return {"sites": sites, **harness.in_fresh_process(_load_in_turn, variants, rounds)}


def _load_file(path: Path, cache: str | None) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = harness.THREADS
    start = time.perf_counter()
    if cache:
        session = glufuse.InferenceSession(path, options, cache_dir=cache)
    else:
        session = onnxruntime.InferenceSession(path, options)
    seconds = time.perf_counter() - start
    del session
    return seconds


def measure_cache(name: str, root: Path, rounds: int = 5) -> harness.Result:
    """Times `glufuse.InferenceSession` with a cache. Each load has a process of its own."""
    path = harness.model_path(root, name)
    stock, later = [], []
    with tempfile.TemporaryDirectory() as cache:
        first = harness.in_fresh_process(_load_file, path, cache)
        for _ in range(rounds):
            stock.append(harness.in_fresh_process(_load_file, path, None))
            later.append(harness.in_fresh_process(_load_file, path, cache))
    return {"stock": statistics.median(stock), "first": first, "later": statistics.median(later)}


def library_table(results: Mapping[str, harness.Result]) -> str:
    relu, chain = results[RELU], results[CHAIN]
    title = f"{chain['sites']:,} fused steps of MatMul, Add, Tanh and Add, {_CHAIN_WIDTH} wide"
    rows = [
        ["One Relu", harness.duration(relu["stock"]), harness.duration(relu["library"]), ""],
        [title, *(harness.duration(chain[key]) for key in ("stock", "library", "fallback"))],
    ]
    table = harness.table(["Model", "Stock", "With the library", "Without it"], rows)
    added = harness.duration(relu["library"] - relu["stock"])
    return f"{table}\n\nRegistering the library thus adds {added} to a session."


def cache_table(results: Mapping[str, harness.Result]) -> str:
    rows = []
    for name in CACHED_MODELS:
        times = (harness.duration(results[name][key]) for key in ("stock", "first", "later"))
        rows.append([MODELS[name].title, *times])
    return harness.table(["Model", "Stock", "First load", "Later loads"], rows)
