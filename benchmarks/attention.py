"""Times one attention node against GroupQueryAttention, or whole models on long prompts.

A long prompt is bound by the FMA units. Each whole model runs it once, in a process of its own, so
those times are not interleaved. Their peak memory includes the logits of every token.
"""

from __future__ import annotations

import argparse
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attention_models
import harness
from attention_models import Sizes

from glufuse import files
from glufuse.compare.inputs import make_inputs

# These are the query heads, KV heads and head_dim of SmolLM2-135M and of Llama 3 8B.
HEADS = [(9, 3, 64), (32, 8, 128)]
LENGTHS = [(16, 16), (128, 128), (512, 512), (1024, 1024), (2048, 2048), (1, 65), (1, 2001)]
# Each layer of a model has its own KV cache, so none stays in the CPU's cache between tokens.
LAYERS = 30
LONG_MODELS = {
    "smollm2-genai-int4": ("sequence_length", "past_sequence_length"),
    "smollm2": ("seq", "past_seq"),
}


def layers(session: Any, feeds: harness.Feeds, sizes: Sizes, count: int) -> Callable[[], object]:
    runners = [harness.bound_runner(session, feeds, sizes.keys) for _ in range(count)]
    return lambda: [run() for run in runners]


def nodes() -> None:
    harness.header("Heads", "Workload", "Stock", "glufuse", "Speed-up")
    for heads in HEADS:
        for queries, keys in LENGTHS:
            sizes = Sizes(queries, keys, *heads)
            model, feeds = attention_models.group_query("float32", sizes)
            count = LAYERS if queries == 1 else 1
            with harness.optimized(model) as paths:
                sessions = (harness.session(p, plugin=bool(n)) for n, p in enumerate(paths))
                result = harness.compare(*(layers(s, feeds, sizes, count) for s in sessions))
            work = f"{keys:,} tokens" if queries > 1 else f"decode after {keys - 1:,}"
            harness.row("{} on {}, head_dim {}".format(*heads), work, *harness.times(result))


def run_once(path: Path, plugin: bool, dims: dict[str, int]) -> tuple[float, int]:
    """Returns the seconds of one run and the peak bytes of this process, which must be new."""
    feeds = make_inputs(files.load(path).model, None, dims, 0)
    session = harness.session(path, plugin=plugin)
    start = time.perf_counter()
    session.run(None, feeds)
    seconds = time.perf_counter() - start
    # The peak from getrusage is of no use, because a child inherits it from its parent.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return seconds, 1024 * int(peak)


def long_prompts(root: Path) -> None:
    harness.header("Model", "Tokens", "Stock", "glufuse", "Peak memory, stock", "glufuse")
    for name, (tokens, cached) in LONG_MODELS.items():
        with harness.optimized(harness.model_path(root, name)) as paths:
            for length in (800, 8000):
                results = []
                for plugin, path in enumerate(paths):
                    dims = {tokens: length, cached: 0}
                    results.append(harness.in_fresh_process(run_once, path, bool(plugin), dims))
                times = [harness.duration(seconds) for seconds, _ in results]
                peaks = [harness.megabytes(peak) for _, peak in results]
                harness.row(name, f"{length:,}", *times, *peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help=harness.FOLDER_HELP)
    folder = parser.parse_args().folder
    long_prompts(folder) if folder else nodes()


if __name__ == "__main__":
    main()
