"""Times quantized weights at accuracy level 0, and a prefill that keeps only its last logits."""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path

import harness
import mlps
import numpy as np
import whole_models

import glufuse
from glufuse import files, library
from glufuse.compare.inputs import make_inputs
from glufuse.compare.timing import Comparison

FORMATS = tuple(mlps.BITS)
DECODER = "smollm2-genai-int4"
_SIZE, _LAYERS, _ROWS = (2048, 1792), 15, (1, 3, 16)
# Reads a prompt of 4,000 tokens in a process that holds nothing else, and prints its peak in KiB.
_LONG_PROMPT = """
import re, sys, numpy, onnxruntime_genai as genai
model = genai.Model(sys.argv[1])
parameters = genai.GeneratorParams(model)
parameters.set_search_options(max_length=4032)
generator = genai.Generator(model, parameters)
generator.append_tokens(numpy.random.default_rng(0).integers(3, 40000, 4000, numpy.int32))
generator.generate_next_token()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def measure_level_0(name: str) -> harness.Result:
    """Times a stack of MLPs at level 0 against stock, and against our own kernel of level 4."""
    stacks = []
    for level in (0, 4):
        options = argparse.Namespace(format=name, level=level, block_size=32, zero_points=False)
        stacks.append(mlps.build(_SIZE, _LAYERS, options))
    results = {}
    with harness.optimized(stacks[0]) as (plain, fused), harness.optimized(stacks[1]) as rounding:
        sessions = [harness.session(plain, plugin=False)]
        sessions += [harness.session(path, plugin=True) for path in (fused, rounding[1])]
        for rows in _ROWS:
            feeds = {"x0": np.random.default_rng(0).standard_normal((rows, _SIZE[0]), np.float32)}
            stock, ours, level_4 = (harness.runner(session, feeds) for session in sessions)
            results[str(rows)] = {
                "timing": asdict(harness.compare(stock, ours)),
                "share_of_level_4": harness.compare(level_4, ours).speedup,
            }
    return results


def level_0_table(results: Mapping[str, harness.Result]) -> str:
    rows = []
    for name in FORMATS:
        for index, (count, result) in enumerate(results[name].items()):
            timing = Comparison(**result["timing"])
            cells = [name * (index == 0), count, harness.duration(timing.a_seconds / _LAYERS)]
            rows.append([*cells, harness.ratio(timing), f"{result['share_of_level_4']:.2f}"])
    titles = ["Weights", "Rows", "Stock, one MLP", "Speed-up", "Share of our speed at level 4"]
    return harness.table(titles, rows)


def measure_logits(root: Path) -> harness.Result:
    """Times a prefill of 128 on one thread, and measures the peak memory of a long one in genai."""
    path = harness.model_path(root, DECODER)
    feeds = make_inputs(files.load(path).model, None, whole_models.GENAI["prefill 128"], 0)

    def runner(model: Path, *, plugin: bool) -> Callable[[], object]:
        session = library.open_session(model, library.session_options(plugin=plugin, threads=1))
        return whole_models.runner(DECODER, session, feeds)

    def peak(folder: Path) -> int:
        return 1024 * int(subprocess.check_output([sys.executable, "-c", _LONG_PROMPT, folder]))

    results, stock = {"Stock": {"peak": peak(path.parent)}}, runner(path, plugin=False)
    for title, logits in (("glufuse", None), ("With `--logits last`", "last")):
        with tempfile.TemporaryDirectory() as folder:
            glufuse.optimize(path.parent, folder, logits=logits)
            timing = harness.compare(stock, runner(Path(folder, path.name), plugin=True))
            results[title] = {"timing": asdict(timing), "peak": peak(Path(folder))}
    return results


def logits_table(results: harness.Result) -> str:
    rows = []
    for title, result in results.items():
        ratio = harness.ratio(Comparison(**result["timing"])) if "timing" in result else ""
        rows.append([title, ratio, harness.megabytes(result["peak"])])
    titles = [whole_models.MODELS[DECODER].title, "Prefill 128, one thread"]
    return harness.table([*titles, "genai's peak memory at 4,000 tokens"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=harness.FOLDER_HELP)
    print(logits_table(measure_logits(parser.parse_args().folder)), end="\n\n", flush=True)
    print(level_0_table({name: measure_level_0(name) for name in FORMATS}))


if __name__ == "__main__":
    main()
