"""Times today's families of language models through onnxruntime-genai, against stock.

On one thread it compares processor time. On more, idle threads spin, so it compares elapsed time.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import harness
import numpy as np

import glufuse

# The keys are the names of the folders that models/export.py writes.
TITLES = {
    "qwen3": "Qwen3",
    "phi4-mini": "Phi-4-mini",
    "gemma3": "Gemma 3",
    "lfm2": "LFM2",
    "qwen3.5": "Qwen3.5",
    "gpt-oss": "gpt-oss",
    "lfm2-moe": "LFM2-MoE",
    "qwen3.5-moe": "Qwen3.5-MoE",
}
_HAVE_EXPERTS = ("gpt-oss", "lfm2-moe", "qwen3.5-moe")
_SHORT_CONTEXT, _LONG_CONTEXT, _PROMPT = 64, 2000, 128
_ROUNDS, _DECODED_TOKENS, _MIN_VOCABULARY = 9, 8, 8192
_MIN_LENGTH = 512  # genai's buffers must hold Gemma's window
_SPIN_SECONDS = 0.15
_COLUMNS = [
    "Decode after 64",
    "Decode after 2,000",
    "Prefill 128",
    "Prefill 128, `--accuracy-level 4`",
]


class Client:
    """Times one model's steps. Some families cannot rewind, so each prompt has a new generator."""

    def __init__(self, folder: Path, threads: int) -> None:
        import onnxruntime_genai as genai

        config = genai.Config(str(folder))
        options = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self._genai, self._model = genai, genai.Model(config)
        self._clock = time.process_time if threads == 1 else time.perf_counter
        self._long_text: Any = None

    def _take_turn(self) -> None:
        """Waits until the other model's threads have stopped spinning."""
        if self._clock is time.perf_counter:
            time.sleep(_SPIN_SECONDS)

    def _read(self, count: int, seed: int) -> tuple[Any, float]:
        parameters = self._genai.GeneratorParams(self._model)
        length = max(count + 2 * (_ROUNDS + 2) * _DECODED_TOKENS, _MIN_LENGTH)
        parameters.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = self._genai.Generator(self._model, parameters)
        tokens = np.random.default_rng(seed).integers(3, _MIN_VOCABULARY, count, np.int32)
        self._take_turn()
        start = self._clock()
        generator.append_tokens(tokens)
        generator.generate_next_token()
        return generator, self._clock() - start

    def _decode(self, generator: Any) -> float:
        start = self._clock()
        for _ in range(_DECODED_TOKENS):
            generator.generate_next_token()
        return (self._clock() - start) / _DECODED_TOKENS

    def prefill(self, seed: int) -> float:
        return self._read(_PROMPT, seed)[1]

    def short_decode(self, seed: int) -> float:
        return self._decode(self._read(_SHORT_CONTEXT, seed)[0])

    def long_decode(self, seed: int) -> float:
        self._long_text = self._long_text or self._read(_LONG_CONTEXT, seed)[0]
        self._take_turn()
        self._decode(self._long_text)  # This brings the model back into the cache.
        return self._decode(self._long_text)


def _speedup(step: Callable[[Client, int], float], stock: Client, ours: Client) -> float:
    """Returns the median ratio of rounds in which the two take turns. The first only warms up."""
    ratios = []
    for seed in range(_ROUNDS + 1):
        order = (stock, ours) if seed % 2 else (ours, stock)
        seconds = {client: step(client, seed) for client in order}
        ratios.append(seconds[stock] / seconds[ours])
    return statistics.median(ratios[1:])


def measure(name: str, root: Path) -> harness.Result:
    """Returns the speed-ups for each of the table's columns, on one thread and on the harness's."""
    result: harness.Result = {}
    with tempfile.TemporaryDirectory() as folder:
        fused, rounded = Path(folder, "fused"), Path(folder, "rounded")
        glufuse.optimize(root / name, fused)
        # The builder gives every other matrix level 4 already.
        if name in _HAVE_EXPERTS:
            glufuse.optimize(root / name, rounded, accuracy_level=4)
        steps = (Client.short_decode, Client.long_decode, Client.prefill)
        for threads in dict.fromkeys((1, harness.THREADS)):
            stock, ours = Client(root / name, threads), Client(fused, threads)
            speedups = [_speedup(step, stock, ours) for step in steps]
            if rounded.exists():
                speedups.append(_speedup(Client.prefill, stock, Client(rounded, threads)))
            for column, speedup in zip(_COLUMNS, speedups, strict=False):
                result.setdefault(column, []).append(speedup)
    return result


def table(results: Mapping[str, harness.Result]) -> str:
    rows = []
    for name, result in results.items():
        cells = [
            ", ".join(f"{speedup:.2f}x" for speedup in result.get(column, ()))
            for column in _COLUMNS
        ]
        rows.append([TITLES[name], *cells])
    return harness.table(["Family", *_COLUMNS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=harness.FOLDER_HELP)
    parser.add_argument("names", nargs="+", choices=TITLES, metavar="NAME", help=", ".join(TITLES))
    options = parser.parse_args()
    print(table({name: measure(name, options.folder) for name in options.names}))


if __name__ == "__main__":
    main()
