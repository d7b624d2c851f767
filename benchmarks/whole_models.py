"""Whole models against stock ONNX Runtime. `python models/export.py FOLDER` makes them."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import harness

from glufuse import files
from glufuse.runtime.compare import footprint
from glufuse.runtime.inputs import make_inputs


class Case(NamedTuple):
    folder: str
    title: str
    works: dict[str, dict[str, int]]  # name: sizes of the symbolic dimensions
    options: dict[str, Any]


def language(tokens: str, cached: str) -> dict[str, dict[str, int]]:
    return {"decode": {tokens: 1, cached: 64}, "prefill": {tokens: 128, cached: 0}}


EXPORTED, BUILT = language("seq", "past_seq"), language("sequence_length", "past_sequence_length")
ENCODE, IMAGE = {"128 tokens": {"seq": 128}}, {"one image": dict[str, int]()}
NO_MLP, THIS_CPU = {"skip": ["MLP"]}, {"this_cpu": True}
CASES = [
    Case("smollm2", "SmolLM2-135M float32", EXPORTED, {}),
    Case("smollm2-fp16", "SmolLM2-135M float16", EXPORTED, {}),
    Case("smollm2-int4", "SmolLM2-135M 4-bit, ORT's quantizer", EXPORTED, {}),
    Case("smollm2-genai", "SmolLM2-135M float32, genai's builder", BUILT, {}),
    Case("smollm2-genai-int4", "SmolLM2-135M 4-bit, genai's builder", BUILT, {}),
    Case("flan-t5-encoder", "flan-t5-small encoder", ENCODE, {}),
    Case("modernbert", "ModernBERT-base", ENCODE, {}),
    Case("detector", "YOLO-style detector, --this-cpu", IMAGE, THIS_CPU),
    Case("efficientnet-b0", "EfficientNet-B0, --this-cpu", IMAGE, THIS_CPU),
    Case("detector", "YOLO-style detector", IMAGE, {}),
    Case("efficientnet-b0", "EfficientNet-B0", IMAGE, {}),
    Case("smollm2", "SmolLM2-135M float32, --skip MLP", EXPORTED, NO_MLP),
    Case("flan-t5-encoder", "flan-t5-small encoder, --skip MLP", ENCODE, NO_MLP),
    Case("modernbert", "ModernBERT-base, --skip MLP", ENCODE, NO_MLP),
]


def measure(case: Case, root: Path, with_openvino: bool) -> list[dict[str, Any]]:
    results = []
    with harness.optimized(root / case.folder / "model.onnx", **case.options) as (stock, fused):
        model = files.load(stock).model
        sessions = harness.session(stock, plugin=False), harness.session(fused, plugin=True)
        # OpenVINO is a peer for models of standard ops only.
        is_standard = all(node.domain == "" for node in model.graph) and not case.options
        openvino = harness.openvino_runner(stock) if with_openvino and is_standard else None
        for work, dims in case.works.items():
            feeds = make_inputs(model, None, dims, 0)
            baseline, ours = (harness.runner(session, feeds) for session in sessions)
            result = harness.compare(baseline, ours)
            before, after = (footprint(path, feeds, harness.THREADS) for path in (stock, fused))
            memory = after.resident_bytes / before.resident_bytes
            peer = f"{harness.compare(baseline, openvino(feeds)).speedup:.2f}x" if openvino else ""
            resident = f"{memory:.2f} of {before.resident_bytes / 1e6:.0f} MB"
            harness.row(case.title, work, *harness.times(result), resident, peer)
            results.append({"model": case.title, "work": work, **vars(result)})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a part of the titles to run")
    parser.add_argument("--openvino", action="store_true", help="also time OpenVINO")
    parser.add_argument("--chart", type=Path, help="draw the results into this SVG file")
    options = parser.parse_args()
    harness.header("Model", "Work", "Stock", "glufuse", "Speed-up", "Memory", "OpenVINO")
    cases = [case for case in CASES if options.only in case.title]
    results = [r for case in cases for r in measure(case, options.folder, options.openvino)]
    if options.chart:
        import chart

        chart.draw([result for result in results if "--skip" not in result["model"]], options.chart)


if __name__ == "__main__":
    main()
