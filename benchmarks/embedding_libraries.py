"""Times fastembed or sentence-transformers on 1,000 texts of mixed lengths, from text to embedding.

One process holds the library's model twice: as it is, and opened under `glufuse.install`.
sentence-transformers needs Optimum, and so the Python that $GLUFUSE_TEST_OPTIMUM_PYTHON names.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import harness
import numpy as np

import glufuse

_TEXTS, _ROUNDS = 1000, 3
_SENTENCE = "the river rose after a week of rain and the town moved its market to higher ground"
_OPTIONS: dict[str, dict[str, Any]] = {
    "Default options": {},
    "`--unpad`": {"unpad": True},
    "`--unpad --precision int16`": {"unpad": True, "precision": "int16"},
}

Embedder = Callable[[list[str]], Any]


def texts() -> list[str]:
    """Their numbers of words are log-normal, from 4 to 100, with a median of 22."""
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(3.1, 0.8, _TEXTS), 4, 100).astype(int)
    return [" ".join(random.choice(_SENTENCE.split(), length)) for length in lengths]


def open_fastembed() -> Embedder:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    if all(model["model"] != name for model in TextEmbedding.list_supported_models()):
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    model = TextEmbedding(name, threads=harness.THREADS)
    return lambda batch: list(model.embed(batch))


def open_sentence_transformers() -> Embedder:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", backend="onnx").encode


LIBRARIES = {"fastembed": open_fastembed, "sentence-transformers": open_sentence_transformers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    open_model = LIBRARIES[parser.parse_args().library]
    embedders = {"": open_model()}
    for title, options in _OPTIONS.items():
        glufuse.install(cache_dir=None, **options)
        embedders[title] = open_model()
    batch, seconds = texts(), {title: list[float]() for title in embedders}
    for _ in range(_ROUNDS):
        for title, embed in embedders.items():
            start = time.perf_counter()
            embed(batch)
            seconds[title].append(time.perf_counter() - start)
    harness.header("Options", "Stock", "Speed-up")
    for title in _OPTIONS:
        ratio = statistics.median(np.divide(seconds[""], seconds[title]))
        harness.row(title, harness.duration(statistics.median(seconds[""])), f"{ratio:.2f}x")


if __name__ == "__main__":
    main()
