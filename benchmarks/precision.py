"""`--precision int16` and OpenVINO's default mode: their speed and their error, against stock."""

from __future__ import annotations

import argparse
from pathlib import Path

import harness
import numpy as np
from whole_models import BUILT, CASES, Case, runner

from glufuse import files
from glufuse.compare.inputs import make_inputs
from glufuse.graph.shapes.known import Array

WORKS = {
    "minilm": {"sequence_length": 128},
    "modernbert": {"seq": 128},
    "smollm2-genai": BUILT["prefill 128"],
    "smollm2": {"seq": 128, "past_seq": 0},
}


def error(actual: Array, expected: Array) -> str:
    return f"{np.linalg.norm(actual - expected) / np.linalg.norm(expected):.1e}"


def measure(case: Case, path: Path) -> None:
    model = files.load(path).model
    feeds = make_inputs(model, None, WORKS[case.folder], 0)
    with harness.optimized(path, precision="int16") as (_, fused):
        sessions = harness.session(path, plugin=False), harness.session(fused, plugin=True)
        expected, actual = (session.run(None, feeds)[0] for session in sessions)
        baseline, ours = (runner(case, session, feeds) for session in sessions)
        cells = [*harness.times(harness.compare(baseline, ours)), error(actual, expected)]
    if all(node.domain == "" for node in model.graph):
        peer = harness.openvino_runner(path, in_float32=False)(feeds)
        cells += [f"{harness.compare(baseline, peer).speedup:.2f}x", error(peer()[0], expected)]
    harness.row(case.title, *cells)


def compare_decoding(case: Case, path: Path) -> None:
    feeds = make_inputs(files.load(path).model, None, BUILT["decode@64"], 0)
    with harness.optimized(path) as first, harness.optimized(path, precision="int16") as second:
        sessions = [harness.session(fused, plugin=True) for _, fused in (first, second)]
        result = harness.compare(*(runner(case, session, feeds) for session in sessions))
    print(f"\nDecode, against lossless 16-bit storage: {harness.ratio(result)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of models/export.py")
    root, cases = parser.parse_args().folder, {case.folder: case for case in CASES}
    harness.header("128 tokens", "Stock", "int16", "Speed-up", "Error", "OpenVINO", "Its error")
    for name in WORKS:
        measure(cases[name], root / name / "model.onnx")
    compare_decoding(cases["smollm2-genai"], root / "smollm2-genai/model.onnx")


if __name__ == "__main__":
    main()
