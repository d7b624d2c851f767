"""How long a session takes to load: stock, glufuse's first time, and from its cache."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import harness
import onnxruntime

import glufuse
from glufuse.compare.footprints import in_fresh_process

MODELS = ["modernbert", "minilm", "smollm2-genai-int4", "yolov8n"]
ROUNDS = 5


def load(path: Path, cache: str | None) -> float:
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


def load_afresh(path: Path, cache: str | None) -> float:
    return in_fresh_process(load, path, cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of models/export.py")
    folder = parser.parse_args().folder
    harness.header("Model", "Stock", "First load", "Second", "Later ones", "Over stock")
    for name in MODELS:
        path = folder / name / "model.onnx"
        with tempfile.TemporaryDirectory() as cache:
            first = load_afresh(path, cache)
            rounds = [(load_afresh(path, None), load_afresh(path, cache)) for _ in range(ROUNDS)]
        stock, later = map(statistics.median, zip(*rounds, strict=True))
        times = map(harness.duration, (stock, first, rounds[0][1], later))
        harness.row(name, *times, f"{later / stock:.2f}")


if __name__ == "__main__":
    main()
