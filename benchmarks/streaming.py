"""Times a model's decode beside a plain read of the bytes that its projections stream.

The read goes through as many bytes of the same mapped file, on the same number of threads. It
has no attention and starts no nodes.
"""

from __future__ import annotations

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
import numpy as np
import onnx_ir as ir
import whole_models

from glufuse import files
from glufuse.compare.inputs import make_inputs

WORKLOAD = "decode after 64"


def streamed_bytes(model: ir.Model) -> int:
    """Returns the size of the weights of all Linears and MLPs."""
    values = {x for node in model.graph if "matrices" in node.attributes for x in node.inputs}
    return sum(x.const_value.nbytes for x in values if x and x.const_value is not None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=harness.FOLDER_HELP)
    parser.add_argument("names", nargs="+", choices=whole_models.MODELS, metavar="NAME")
    options = parser.parse_args()
    harness.header("Model", "Streamed", "Plain read", "Decode", "Share of its rate", "Speed-up")
    for name in options.names:
        with harness.optimized(harness.model_path(options.folder, name)) as (stock, fused):
            loaded = files.load(fused)
            size = streamed_bytes(loaded.model)
            words = np.memmap(min(loaded.data_files), np.uint8, "r")[: size // 8 * 8].view(
                np.uint64
            )
            parts = np.array_split(np.asarray(words), harness.THREADS)
            dims = whole_models.MODELS[name].workloads[WORKLOAD]
            feeds = make_inputs(files.load(stock).model, None, dims, 0)
            sessions = harness.session(stock, plugin=False), harness.session(fused, plugin=True)
            baseline, ours = (whole_models.runner(name, session, feeds) for session in sessions)
            with ThreadPoolExecutor(harness.THREADS) as pool:
                read = harness.compare(lambda: list(pool.map(np.max, parts)), ours)  # noqa: B023
            harness.row(
                name,
                harness.megabytes(size),
                f"{harness.duration(read.a_seconds)}, {size / read.a_seconds / 1e9:.0f} GB/s",
                harness.duration(read.b_seconds),
                f"{read.speedup:.0%}",
                harness.ratio(harness.compare(baseline, ours)),
            )


if __name__ == "__main__":
    main()
