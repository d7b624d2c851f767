"""Folders of sample models, each with a manifest that gives their inputs."""

import json

import numpy as np
import onnx
import pytest

from support import ROOT


def listed(folder):
    entries = json.loads((ROOT / folder / "manifest.json").read_text()).items()
    return [pytest.param(ROOT / folder / name, entry, id=name) for name, entry in entries]


def load(path):
    return (
        onnx.parser.parse_model(path.read_text()) if path.suffix == ".onnxtxt" else onnx.load(path)
    )


def inputs(entry):
    random, feeds = np.random.default_rng(0), {}
    for name, spec in entry["inputs"].items():
        if "values" in spec:
            values = spec["values"]
        elif "low" in spec:
            values = random.integers(spec["low"], spec["high"], spec["shape"])
        else:
            values = random.standard_normal(spec["shape"])
        feeds[name] = np.asarray(values).astype(spec["dtype"])
    return feeds
