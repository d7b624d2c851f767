"""Every family over seeded shapes, to find any default fusion that is slower than stock.

Exits with 1 if one stays below the floor when it is measured again.
"""

from __future__ import annotations

import argparse
import math
import re
import statistics
import sys
import zlib
from collections.abc import Iterator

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
# Multiply-adds of one projection, so that a run stays below a tenth of a second.
MAX_WORK = 1 << 31
RERUNS = 2
# Rows and three widths, beside the drawn ones: the corners, narrow widths, and layers that stay
# in the cache.
FIXED = [(1, 2, 2, 2), (MAX_ROWS, 2, 2, 2), (1, MAX_WIDTH, 2, 2), (MAX_ROWS, 2, MAX_WIDTH, 2)]
FIXED += [(MAX_ROWS, MAX_WIDTH, 2, 2), (1024, 3, 5, 3), (512, 6, 17, 6), (128, 64, 128, 64)]
FIXED += [
    (1, 384, 1536, 384),
    (3, 576, 576, 192),
    (100, 384, 384, 384),
    (300, 384, MAX_WIDTH, 384),
]


def shapes(name: str, count: int, seed: int) -> Iterator[tuple[int, ...]]:
    yield from FIXED
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    while count:
        rows = round(2 ** random.uniform(0, math.log2(MAX_ROWS)))
        widths = [round(2 ** random.uniform(1, math.log2(MAX_WIDTH))) for _ in range(3)]
        if random.random() < 0.5:  # as real models have them
            widths = [width if width < 32 else width // 32 * 32 for width in widths]
        if rows * widths[1] * max(widths[0], widths[2]) <= MAX_WORK:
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


def sweep(name: str, options: argparse.Namespace) -> list[str]:
    """Prints the family's row, and returns its slow cases."""
    results, refused = {}, 0
    for shape in options.shape or shapes(name, options.count, options.seed):
        stock, feeds = sweep_models.FAMILIES[name](*shape)
        precision = "int16" if "int16" in name else None
        fusing = glufuse.FusePass(everywhere=options.everywhere, precision=precision)
        fused = fusing(ir.from_proto(stock))
        if fused.report.warnings:
            raise RuntimeError(f"{name} {shape}: {fused.report.warnings[0]}")
        refused += not fused.report.sites
        models = stock, ir.to_proto(fused.model)
        for threads in (1, 2) if fused.report.sites else ():
            ratio = speedup(models, feeds, threads, 0)
            for _ in range(RERUNS):
                if ratio < FLOOR:
                    ratio = speedup(models, feeds, threads, 0.6)
            results[f"{list(shape)}, {threads} thread{'s' * (threads - 1)}"] = ratio
    if not results:
        harness.row(name, 0, refused, "", "", "")
        return []
    worst = min(results, key=results.__getitem__)
    middle = statistics.median(results.values())
    harness.row(name, len(results), refused, f"{middle:.2f}x", f"{results[worst]:.2f}x", worst)
    return [f"{name} {case}: {ratio:.2f}x" for case, ratio in results.items() if ratio < FLOOR]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the names to run")
    parser.add_argument("--count", type=int, default=10, help="drawn shapes for each family")
    parser.add_argument(
        "--shape", action="append", nargs=4, type=int, help="rows and three widths, to run instead"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--everywhere", action="store_true", help="also time the refused shapes")
    options = parser.parse_args()
    harness.header("Family", "Timed", "Shapes refused", "Median", "Worst", "At rows and widths")
    names = [name for name in sweep_models.FAMILIES if re.search(options.only, name)]
    slow = [case for name in names for case in sweep(name, options)]
    sys.exit("\n".join(slow) or None)


if __name__ == "__main__":
    main()
