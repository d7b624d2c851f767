"""Models that a release optimized, with inputs and the expected result. Never regenerate them.

A name is a fused op's, then what is special about the model. The expected result is that
of the graph that the model was made from, or of float64 arithmetic.
"""

import numpy as np
import onnx

from support import ROOT, models

PATHS = sorted(ROOT.glob("tests/frozen/*.onnx"))


def load(path):
    """numpy saves bfloat16 as two raw bytes."""
    arrays = np.load(path.with_suffix(".npz")).items()
    feeds = {name: x.view(models.BFLOAT16) if x.dtype.kind == "V" else x for name, x in arrays}
    inputs = {name: x for name, x in feeds.items() if not name.startswith("expected")}
    return onnx.load(path), inputs, feeds["expected"]


def later_results(path):
    """Those after the first."""
    arrays = np.load(path.with_suffix(".npz"))
    return [arrays[name] for name in sorted(arrays) if name.startswith("expected_")]


def tolerance(path, expected):
    if "I16" in path.stem:
        return 1e-3
    return 3e-2 if "level4" in path.stem else models.TOLERANCE.get(expected.dtype.name)
