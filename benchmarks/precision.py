"""Measures the speed and the error of `--precision int16` against stock ONNX Runtime."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import harness
import numpy as np
from whole_models import GENAI, MODELS, PYTORCH, runner

from glufuse import files
from glufuse.compare.inputs import make_inputs
from glufuse.compare.timing import Comparison
from glufuse.graph.shapes.known import Array

# Each model reads 128 tokens.
DIMS = {
    "minilm": {"sequence_length": 128},
    "modernbert": {"seq": 128},
    "smollm2-genai": GENAI["prefill 128"],
    "smollm2": PYTORCH["prefill 128"],
}


def rms_error(actual: Array, expected: Array) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def measure(name: str, root: Path, *, with_openvino: bool = False) -> harness.Result:
    """Returns the times, and the errors of the model's first output."""
    path = harness.model_path(root, name)
    model = files.load(path).model
    feeds = make_inputs(model, None, DIMS[name], 0)
    with harness.optimized(path, precision="int16") as (_, fused):
        sessions = harness.session(path, plugin=False), harness.session(fused, plugin=True)
        expected, actual = (session.run(None, feeds)[0] for session in sessions)
        baseline, ours = (runner(name, session, feeds) for session in sessions)
        result = {
            "timing": asdict(harness.compare(baseline, ours)),
            "rms_error": rms_error(actual, expected),
            "max_error": float(np.abs(actual - expected).max() / np.abs(expected).max()),
        }
    if with_openvino and all(node.domain == "" for node in model.graph):
        peer = harness.openvino_runner(path, in_float32=False)(feeds)
        result["openvino"] = harness.compare(baseline, peer).speedup
        result["openvino_rms_error"] = rms_error(peer()[0], expected)
    return result


def table(results: Mapping[str, harness.Result], *, with_openvino: bool = False) -> str:
    titles = ["Model, on 128 tokens", "Stock", "Speed-up", "RMS error", "Max error"]
    rows = []
    for name, result in results.items():
        timing = Comparison(**result["timing"])
        cells = [MODELS[name].title, harness.duration(timing.a_seconds), harness.ratio(timing)]
        cells += [f"{result['rms_error']:.1e}", f"{result['max_error']:.1e}"]
        if "openvino" in result:
            cells += [f"{result['openvino']:.2f}x", f"{result['openvino_rms_error']:.1e}"]
        rows.append(cells)
    return harness.table(titles + ["OpenVINO", "Its RMS error"] * with_openvino, rows)


def compare_decoding(name: str, root: Path) -> Comparison:
    """Times a genai model's decode in int16 against that of its default optimization."""
    path = harness.model_path(root, name)
    feeds = make_inputs(files.load(path).model, None, GENAI["decode after 64"], 0)
    with harness.optimized(path) as first, harness.optimized(path, precision="int16") as second:
        sessions = [harness.session(fused, plugin=True) for _, fused in (first, second)]
        return harness.compare(*(runner(name, session, feeds) for session in sessions))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=harness.FOLDER_HELP)
    parser.add_argument(
        "--openvino", action="store_true", help="also run OpenVINO, in its default precision"
    )
    options = parser.parse_args()
    results = {name: measure(name, options.folder, with_openvino=options.openvino) for name in DIMS}
    print(table(results, with_openvino=options.openvino))
    decoding = harness.ratio(compare_decoding("smollm2-genai", options.folder))
    print(f"\nDecode, against lossless 16-bit storage: {decoding}")


if __name__ == "__main__":
    main()
