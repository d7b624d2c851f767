"""Whole models against stock ONNX Runtime. `python models/export.py FOLDER` makes them."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import harness

from glufuse import files
from glufuse.compare.footprints import footprint
from glufuse.compare.inputs import make_inputs


class Case(NamedTuple):
    folder: str
    title: str
    works: dict[str, dict[str, int]]  # name: sizes of the symbolic dimensions
    options: dict[str, Any]


def language(tokens: str, cached: str, *, is_long: bool = False) -> dict[str, dict[str, int]]:
    works = {}
    for context, prompt in [(64, 128), (2000, 1024)][: 1 + is_long]:
        works[f"decode@{context:,}"] = {tokens: 1, cached: context}
        works[f"prefill {prompt:,}"] = {tokens: prompt, cached: 0}
    return works


def encode(tokens: str, *lengths: int) -> dict[str, dict[str, int]]:
    return {f"{length} tokens": {tokens: length} for length in lengths}


def images(*batches: tuple[int, int]) -> dict[str, dict[str, int]]:
    works = {}
    for count, side in batches:
        title = f"{side}x{side}" + f", a batch of {count}" * (count > 1)
        works[title] = {"batch": count, "height": side, "width": side}
    return works


EXPORTED, BUILT = language("seq", "past_seq"), language("sequence_length", "past_sequence_length")
LONG_EXPORTED = language("seq", "past_seq", is_long=True)
LONG_BUILT = language("sequence_length", "past_sequence_length", is_long=True)
WHISPER = {
    "decode@64": {
        "decoder_sequence_length": 1,
        "past_decoder_sequence_length": 64,
        "encoder_sequence_length": 1500,
    }
}
CASES = [
    Case("smollm2-genai", "SmolLM2-135M float32, genai's builder", LONG_BUILT, {}),
    Case("smollm2-genai-int4", "SmolLM2-135M 4-bit, genai's builder", LONG_BUILT, {}),
    Case("smollm2-genai-int8", "SmolLM2-135M 8-bit, genai's builder", BUILT, {}),
    Case("smollm2-genai-mixed", "SmolLM2-135M 4- and 8-bit, genai's builder", BUILT, {}),
    Case("smollm2-360m-genai-int4", "SmolLM2-360M 4-bit, genai's builder", BUILT, {}),
    Case("smollm2", "SmolLM2-135M float32, PyTorch", LONG_EXPORTED, {}),
    Case("smollm2-fp16", "SmolLM2-135M float16, PyTorch", EXPORTED, {}),
    Case("smollm2-int4", "SmolLM2-135M 4-bit, ORT's quantizer", EXPORTED, {}),
    Case("whisper-decoder", "whisper-tiny decoder", WHISPER, {}),
    Case("minilm", "all-MiniLM-L6-v2", encode("sequence_length", 16, 128), {}),
    Case("modernbert", "ModernBERT-base", encode("seq", 16, 512), {}),
    Case("flan-t5-encoder", "flan-t5-small encoder", encode("seq", 128), {}),
    Case("yolov8n", "YOLOv8n's layers", images((1, 320), (1, 640), (8, 320)), {}),
    Case("yolox-s", "YOLOX-s's layers", images((1, 640)), {}),
    Case("efficientnet-b0", "EfficientNet-B0", images((1, 224), (8, 224)), {}),
    Case("resnet-50", "ResNet-50", images((1, 224)), {}),
]


def runner(case: Case, session: Any, feeds: harness.Feeds) -> Callable[[], object]:
    if "genai" in case.folder:
        return harness.bound_runner(session, feeds, feeds["attention_mask"].shape[1])
    return harness.runner(session, feeds)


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
            baseline, ours = (runner(case, session, feeds) for session in sessions)
            result = harness.compare(baseline, ours)
            before, after = (footprint(path, feeds, harness.THREADS) for path in (stock, fused))
            without = footprint(fused, feeds, harness.THREADS, plugin=False)
            shares = [
                f"{size.resident_bytes / before.resident_bytes:.2f}" for size in (after, without)
            ]
            if "images" in feeds:
                plain = harness.runner(harness.session(fused, plugin=False), feeds)
                shares[1] += f"; {harness.compare(baseline, plain).speedup:.2f}x"
            peer = f"{harness.compare(baseline, openvino(feeds)).speedup:.2f}x" if openvino else ""
            resident = f"{shares[0]} of {before.resident_bytes / 1e6:.0f} MB"
            harness.row(case.title, work, *harness.times(result), resident, shares[1], peer)
            results.append({"model": case.title, "work": work, **vars(result)})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a part of the titles to run")
    parser.add_argument("--openvino", action="store_true", help="also time OpenVINO")
    parser.add_argument("--chart", type=Path, help="draw the results into this SVG file")
    options = parser.parse_args()
    harness.header(
        "Model", "Work", "Stock", "glufuse", "Speed-up", "Memory", "Without the library", "OpenVINO"
    )
    cases = [case for case in CASES if options.only in case.title]
    results = [r for case in cases for r in measure(case, options.folder, options.openvino)]
    if options.chart:
        import chart

        chart.draw(results, options.chart)


if __name__ == "__main__":
    main()
