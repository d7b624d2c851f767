"""Times whole models against stock ONNX Runtime, and measures their memory."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import harness

from glufuse import files
from glufuse.compare.footprints import footprint
from glufuse.compare.inputs import make_inputs
from glufuse.compare.timing import Comparison

# Maps the name of each workload to the sizes that it gives a model's symbolic dimensions.
Workloads = dict[str, dict[str, int]]


class Model(NamedTuple):
    title: str
    workloads: Workloads


def decoder(tokens: str, cached: str, context: int = 64, prompt: int = 128) -> Workloads:
    """Decodes one token after `context` cached ones, and reads a prompt with an empty cache."""
    return {
        f"decode after {context:,}": {tokens: 1, cached: context},
        f"prefill {prompt:,}": {tokens: prompt, cached: 0},
    }


def encoder(tokens: str, *lengths: int) -> Workloads:
    return {f"{length} tokens": {tokens: length} for length in lengths}


def image(side: int) -> Workloads:
    return {f"{side}x{side}": {"batch": 1, "height": side, "width": side}}


PYTORCH = decoder("seq", "past_seq")
GENAI = decoder("sequence_length", "past_sequence_length")
GENAI_LONG = decoder("sequence_length", "past_sequence_length", 2000, 1024)
WHISPER = {
    "decode after 64": {
        "decoder_sequence_length": 1,
        "past_decoder_sequence_length": 64,
        "encoder_sequence_length": 1500,
    }
}
# The keys are the names of the folders that models/export.py writes.
MODELS = {
    "smollm2-genai": Model("SmolLM2-135M float32, genai", GENAI),
    "smollm2-genai-int8": Model("SmolLM2-135M 8-bit, genai", GENAI),
    "smollm2-genai-mixed": Model("SmolLM2-135M 4- and 8-bit, genai", GENAI),
    "smollm2-genai-int4": Model("SmolLM2-135M 4-bit, genai", GENAI | GENAI_LONG),
    "smollm2-360m-genai-int4": Model("SmolLM2-360M 4-bit, genai", GENAI),
    "smollm2": Model("SmolLM2-135M float32, PyTorch", PYTORCH),
    "smollm2-fp16": Model("SmolLM2-135M float16, PyTorch", PYTORCH),
    "smollm2-int4": Model("SmolLM2-135M 4-bit, PyTorch", PYTORCH),
    "whisper-decoder": Model("whisper-tiny decoder", WHISPER),
    "minilm": Model("all-MiniLM-L6-v2", encoder("sequence_length", 16, 128)),
    "modernbert": Model("ModernBERT-base", encoder("seq", 512)),
    "flan-t5-encoder": Model("flan-t5-small encoder", encoder("seq", 128)),
    "yolov8n": Model("YOLOv8n", image(640)),
    "yolox-s": Model("YOLOX-s", image(640)),
    "efficientnet-b0": Model("EfficientNet-B0", image(224)),
    "resnet-50": Model("ResNet-50", image(224)),
}


def runner(name: str, session: Any, feeds: harness.Feeds) -> Callable[[], object]:
    """Returns a function that runs the model once, in the way that its usual client does."""
    if "genai" in name:
        return harness.bound_runner(session, feeds, feeds["attention_mask"].shape[1])
    return harness.runner(session, feeds)


def measure(name: str, root: Path, *, with_openvino: bool = False) -> harness.Result:
    """Returns the times and the resident memory of each of the model's workloads."""
    results = {}
    with harness.optimized(harness.model_path(root, name)) as (stock, fused):
        model = files.load(stock).model
        sessions = harness.session(stock, plugin=False), harness.session(fused, plugin=True)
        # OpenVINO is compared only on models that consist of standard ops.
        is_standard = all(node.domain == "" for node in model.graph)
        openvino = harness.openvino_runner(stock) if with_openvino and is_standard else None
        for workload, dims in MODELS[name].workloads.items():
            feeds = make_inputs(model, None, dims, 0)
            baseline, ours = (runner(name, session, feeds) for session in sessions)
            results[workload] = {
                "timing": asdict(harness.compare(baseline, ours)),
                "stock_bytes": _resident_bytes(stock, feeds, plugin=False),
                "fused_bytes": _resident_bytes(fused, feeds, plugin=True),
                "fallback_bytes": _resident_bytes(fused, feeds, plugin=False),
                "openvino": openvino and harness.compare(baseline, openvino(feeds)).speedup,
            }
    return results


def _resident_bytes(path: Path, feeds: harness.Feeds, *, plugin: bool) -> int:
    return footprint(path, feeds, harness.THREADS, plugin=plugin).resident_bytes


def table(results: Mapping[str, harness.Result], *, with_openvino: bool = False) -> str:
    titles = ["Model", "Workload", "Stock", "Speed-up"]
    titles += ["Stock's memory", "With the library", "Without it"]
    rows = []
    for name, workloads in results.items():
        for index, (workload, result) in enumerate(workloads.items()):
            timing, stock = Comparison(**result["timing"]), result["stock_bytes"]
            cells = [MODELS[name].title if index == 0 else "", workload]
            cells += [harness.duration(timing.a_seconds), harness.ratio(timing)]
            cells.append(harness.megabytes(stock))
            cells += [f"{result[key] / stock:.0%}" for key in ("fused_bytes", "fallback_bytes")]
            if with_openvino:
                cells.append(f"{result['openvino']:.2f}x" if result["openvino"] else "")
            rows.append(cells)
    return harness.table(titles + ["OpenVINO"] * with_openvino, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=harness.FOLDER_HELP)
    parser.add_argument("names", nargs="+", choices=MODELS, metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--openvino", action="store_true", help="also time OpenVINO, in float32")
    options = parser.parse_args()
    results = {
        name: measure(name, options.folder, with_openvino=options.openvino)
        for name in options.names
    }
    print(table(results, with_openvino=options.openvino))


if __name__ == "__main__":
    main()
