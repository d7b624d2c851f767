"""Times a wheel's library against the installed one, on the same optimized models."""

from __future__ import annotations

import argparse
import tempfile
import zipfile
from pathlib import Path

import harness
import whole_models

from glufuse import files, library
from glufuse.compare.inputs import make_inputs

MODELS = ["smollm2-genai", "smollm2-genai-int4", "minilm", "yolov8n", "efficientnet-b0"]


def measure(name: str, root: Path, other: str) -> None:
    title, workloads = whole_models.MODELS[name]
    with harness.optimized(harness.model_path(root, name)) as (stock, fused):
        options = library.session_options(plugin=False, threads=harness.THREADS)
        options.register_custom_ops_library(other)
        sessions = harness.session(fused, plugin=True), library.open_session(fused, options)
        for workload, dims in list(workloads.items())[:2]:
            feeds = make_inputs(files.load(stock).model, None, dims, 0)
            result = harness.compare(*(whole_models.runner(name, s, feeds) for s in sessions))
            harness.row(title, workload, *harness.times(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=harness.FOLDER_HELP)
    parser.add_argument("wheel", type=Path)
    options = parser.parse_args()
    harness.header("Model", "Workload", "Installed", "Wheel", "Speed-up")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(options.wheel) as archive:
        other = archive.extract(f"glufuse/{Path(library.library_path()).name}", folder)
        for name in MODELS:
            measure(name, options.folder, other)


if __name__ == "__main__":
    main()
