"""Times each family at many shapes, to find any default fusion that is slower than stock.

It exits with 1 if a case stays below the floor when it is timed again for longer. Many cases are
within a few percent of stock, so on a busy machine some fall short by chance. Time those alone,
with --only and --shape, before you believe them.

The known losses lie outside the default shapes. To see that of float products with few rows, add
`--shape R 768 768 768 --shape R 384 1536 384` for each R of 4, 6, 10 and 16.
"""

from __future__ import annotations

import argparse
import math
import re
import statistics
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import harness
import numpy as np
import onnx
import onnx_ir as ir
import sweep_models

import glufuse
from glufuse import library
from glufuse.compare import timing

FLOOR = 0.95
MAX_ROWS, MAX_WIDTH = 2048, 8192
# One projection may take this many multiply-adds, so that a run stays below a tenth of a second.
MAX_MULTIPLY_ADDS = 1 << 31
MAX_RETRIES, RETRY_SECONDS = 2, 0.6
# A shape is a number of rows and three widths. Every family is run at these, which are the corners
# of the range, some narrow widths, and layers whose weights stay in the cache.
FIXED = [(1, 2, 2, 2), (MAX_ROWS, 2, 2, 2), (1, MAX_WIDTH, 2, 2), (MAX_ROWS, 2, MAX_WIDTH, 2)]
FIXED += [(MAX_ROWS, MAX_WIDTH, 2, 2), (1024, 3, 5, 3), (512, 6, 17, 6), (128, 64, 128, 64)]
FIXED += [
    (1, 384, 1536, 384),
    (3, 576, 576, 192),
    (100, 384, 384, 384),
    (300, 384, MAX_WIDTH, 384),
]
_TITLES = ["Left alone", "Median", "Worst", "Worst case: rows and widths"]


def shapes(name: str, count: int, seed: int) -> Iterator[tuple[int, ...]]:
    """Yields the fixed shapes, and then `count` random ones that depend on the family's name."""
    yield from FIXED
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    while count:
        rows = round(2 ** random.uniform(0, math.log2(MAX_ROWS)))
        widths = [round(2 ** random.uniform(1, math.log2(MAX_WIDTH))) for _ in range(3)]
        if random.random() < 0.5:  # Real models mostly have widths in multiples of 32.
            widths = [width if width < 32 else width // 32 * 32 for width in widths]
        if rows * widths[1] * max(widths[0], widths[2]) <= MAX_MULTIPLY_ADDS:
            count -= 1
            yield rows, *widths


def speedup(
    models: tuple[onnx.ModelProto, ...], feeds: harness.Feeds, threads: int, seconds: float
) -> float:
    runners = []
    for model, plugin in zip(models, (False, True), strict=True):
        options = library.session_options(plugin=plugin, threads=threads)
        runners.append(
            harness.runner(library.open_session(model.SerializeToString(), options), feeds)
        )
    return timing.compare(*runners, seconds).speedup


def measure(
    name: str,
    shapes: Iterable[Sequence[int]],
    thread_counts: Sequence[int],
    *,
    everywhere: bool = False,
) -> harness.Result:
    """Returns the speed-up of each case, and the number of shapes at which nothing is fused.

    A shape is timed if any part of it is fused. A gated MLP that is refused still has its GLU.
    """
    cases, left_alone = [], 0
    for shape in shapes:
        stock, feeds = sweep_models.FAMILIES[name](*shape)
        precision = "int16" if "int16" in name else None
        fused = glufuse.FusePass(everywhere=everywhere, precision=precision)(ir.from_proto(stock))
        if fused.report.warnings:
            raise RuntimeError(f"{name} {shape}: {fused.report.warnings[0]}")
        if not fused.report.sites:
            left_alone += 1
            continue
        models = stock, ir.to_proto(fused.model)
        for threads in thread_counts:
            ratio = speedup(models, feeds, threads, 0)
            for _ in range(MAX_RETRIES):
                if ratio < FLOOR:
                    ratio = speedup(models, feeds, threads, RETRY_SECONDS)
            cases.append({"shape": list(shape), "threads": threads, "speedup": ratio})
    return {"cases": cases, "left_alone": left_alone}


def _summary(results: Mapping[str, harness.Result]) -> list[object]:
    """Returns the cells of one row, which sums up the results of these families."""
    cases = [(name, case) for name, result in results.items() for case in result["cases"]]
    counts = [len(cases), sum(result["left_alone"] for result in results.values())]
    if not cases:
        return [*counts, "", "", ""]
    median = statistics.median(case["speedup"] for _, case in cases)
    name, worst = min(cases, key=lambda pair: pair[1]["speedup"])
    place = f"{name}: {worst['shape']}" if len(results) > 1 else _describe(worst)
    return [*counts, f"{median:.2f}x", f"{worst['speedup']:.2f}x", place]


def _describe(case: harness.Result) -> str:
    return f"{case['shape']}, {case['threads']} thread{'s' * (case['threads'] != 1)}"


def group_table(results: Mapping[str, harness.Result]) -> str:
    rows = []
    for group, families in sweep_models.GROUPS.items():
        rows.append([group, *_summary({name: results[name] for name in families})])
    return harness.table(["Group", "Shapes timed", *_TITLES], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the names to run")
    parser.add_argument("--count", type=int, default=10, help="random shapes for each family")
    parser.add_argument(
        "--shape", action="append", nargs=4, type=int, help="rows and three widths, to run instead"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--everywhere", action="store_true", help="also time the refused shapes")
    options = parser.parse_args()
    harness.header("Family", "Cases timed", *_TITLES)
    slow = []
    for name in sweep_models.FAMILIES:
        if not re.search(options.only, name):
            continue
        chosen = options.shape or shapes(name, options.count, options.seed)
        result = measure(name, chosen, (1, 2), everywhere=options.everywhere)
        harness.row(name, *_summary({name: result}))
        for case in result["cases"]:
            if case["speedup"] < FLOOR:
                slow.append(f"{name} {_describe(case)}: {case['speedup']:.2f}x")
    sys.exit("\n".join(slow) or None)


if __name__ == "__main__":
    main()
