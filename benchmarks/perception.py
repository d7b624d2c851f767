"""Times encoders and models of speech and vision against stock, on one thread and on more."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np

from glufuse import library
from glufuse.compare.timing import Comparison

Draw = Callable[[np.random.Generator], harness.Feeds]
_MAX_TOKENS, _VOCABULARY, _PHONEMES = 128, 30_000, 100


def texts(count: int, *, is_padded: bool = True) -> Draw:
    """The lengths of padded texts are log-normal, with a median of 27 tokens."""

    def draw(random: np.random.Generator) -> harness.Feeds:
        lengths = np.clip(random.lognormal(3.3, 0.8, count), 6, _MAX_TOKENS).astype(int)
        mask = np.arange(lengths.max()) < lengths[:, None]
        mask = (mask | (not is_padded)).astype(np.int64)
        tokens = mask * random.integers(1000, _VOCABULARY, mask.shape)
        return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}

    return draw


def noise(*shape: int) -> Draw:
    return lambda random: {"x": random.standard_normal(shape, np.float32)}


def phonemes(random: np.random.Generator) -> harness.Feeds:
    """The scales turn off the model's own noise, so that every run gives speech of one length."""
    tokens = random.integers(3, _PHONEMES, (1, 150)) * (np.arange(150) % 2)
    scales = np.array([0, 1, 0], np.float32)
    return {"input": tokens, "input_lengths": np.array([150]), "scales": scales}


class Case(NamedTuple):
    title: str
    workload: str
    folder: str  # the name that models/export.py gives it
    draw: Draw
    options: Mapping[str, Any] = {}
    baseline: str | None = None  # the folder of the model that stock runs, if that is another


_BATCH, _INT16 = "32 padded texts", {"unpad": True, "precision": "int16"}
CASES = {
    "minilm": Case("all-MiniLM-L6-v2", _BATCH, "minilm", texts(32)),
    "optimized": Case(
        "After ONNX Runtime's optimizer", _BATCH, "minilm-optimized", texts(32), {}, "minilm"
    ),
    "unpad": Case("With `--unpad`", _BATCH, "minilm", texts(32), {"unpad": True}),
    "no padding": Case(
        "With `--unpad`",
        "32 texts, no padding",
        "minilm",
        texts(32, is_padded=False),
        {"unpad": True},
    ),
    "int16": Case("With `--unpad --precision int16`", _BATCH, "minilm", texts(32), _INT16),
    "reranker": Case("ms-marco-MiniLM-L6-v2, a reranker", "8 padded pairs", "reranker", texts(8)),
    "dinov2": Case(
        "dinov2-small, after that optimizer",
        "224x224",
        "dinov2-optimized",
        noise(1, 3, 224, 224),
        baseline="dinov2",
    ),
    "conformer": Case("Four Conformer layers", "250 frames", "conformer", noise(1, 250, 256)),
    "wav2vec2": Case("wav2vec2-base", "4 seconds", "wav2vec2", noise(1, 64_000)),
    "piper": Case("piper, a medium voice", "75 phonemes", "piper", phonemes),
    "detector": Case("PaddleOCR's detector", "736x992", "ocr-detector", noise(1, 3, 736, 992)),
    "recognizer": Case(
        "PaddleOCR's recognizer", "6 lines of 48x640", "ocr-recognizer", noise(6, 3, 48, 640)
    ),
    "vae": Case("Two stages of a VAE decoder", "32x32 to 64x64", "vae", noise(1, 4, 32, 32)),
}
FOLDERS = sorted({name for case in CASES.values() for name in (case.folder, case.baseline) if name})


def measure(name: str, root: Path) -> harness.Result:
    """Returns the timing for each number of threads."""
    case, results = CASES[name], {}
    feeds = case.draw(np.random.default_rng(0))
    stock = harness.model_path(root, case.baseline or case.folder)
    with harness.optimized(harness.model_path(root, case.folder), **case.options) as (_, fused):
        for threads in dict.fromkeys((1, harness.THREADS)):
            runners = []
            for path, plugin in ((stock, False), (fused, True)):
                options = library.session_options(plugin=plugin, threads=threads)
                session = library.open_session(path, options)
                used = {each.name: feeds[each.name] for each in session.get_inputs()}
                runners.append(harness.runner(session, used))
            results[str(threads)] = asdict(harness.compare(*runners))
    return results


def table(results: Mapping[str, harness.Result]) -> str:
    rows, counts = [], list(next(iter(results.values())))
    for name, result in results.items():
        timings = [Comparison(**result[count]) for count in counts]
        cells = [CASES[name].title, CASES[name].workload, harness.duration(timings[0].a_seconds)]
        rows.append([*cells, *map(harness.ratio, timings)])
    titles = [f"On {count} thread{'s' * (count != '1')}" for count in counts]
    return harness.table(["Model", "Workload", "Stock, one thread", *titles], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=harness.FOLDER_HELP)
    parser.add_argument("names", nargs="+", choices=CASES, metavar="NAME", help=", ".join(CASES))
    options = parser.parse_args()
    print(table({name: measure(name, options.folder) for name in options.names}))


if __name__ == "__main__":
    main()
